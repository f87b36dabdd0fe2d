// The costs here are counts of cycles and bytes, not timings.
#include "cuda/hopper/plan.cuh"

#include <algorithm>
#include <cmath>

namespace pykernels::cuda::hopper {
namespace {

constexpr int kLongestBox = 256, kMaxPatchPasses = 32;
constexpr int64_t kMaxPixels = 1 << 30;  // so that box coordinates past the end fit an int
// A ring of activations holds two pieces of the three tensors that a block's end reads.
constexpr int kSmallestRing = 2 * 3 * piece_bytes(kWideTile, 2);
constexpr int kFewestWeightSteps = 4, kMostWeightBytes = 48 << 10;
// One stage multiplies and one is rewritten while a third is on its way.
constexpr int kFewestStages = 3;
constexpr int kSplitCostInPixels = 512;

// Where a tap falls along one axis.
struct Offset {
  int plane, distance;

  static Offset of(const Axis& axis, int64_t tap) {
    const int64_t position = tap - axis.padding;
    const int64_t plane = (position % axis.stride + axis.stride) % axis.stride;
    return {static_cast<int>(plane), static_cast<int>((position - plane) / axis.stride)};
  }
};

bool splits_into_planes(const Axis& axis) {
  return axis.stride <= 2 && axis.input == axis.stride * axis.output && axis.taps < kMaxHaloTaps;
}

// Cycles of shared memory for a wgmma and its operands. Each narrower tile reloads the left one.
int tile_cost(int columns) { return 32 + columns * 3 / 8; }

double patch_loads(const Taps& taps, const PatchShape& patch, int outputs) {
  const int planes = taps.first_plane[kMaxPhases];
  return static_cast<double>(planes) * patch.copied_bytes / kPatchRowBytes / outputs /
         (taps.row_stride * taps.column_stride);
}

}  // namespace

std::optional<Taps> Taps::of(int64_t batch, const std::vector<Phase2d>& phases) {
  const Axis &rows = phases[0].height.axis, &columns = phases[0].width.axis;
  if (phases.size() > kMaxPhases || batch * rows.input * columns.input > kMaxPixels) return {};
  int64_t count = 0;
  for (const Phase2d& phase : phases) {
    if (!splits_into_planes(phase.height.axis) || !splits_into_planes(phase.width.axis)) return {};
    count += phase.taps();
  }
  if (count > kMaxTaps || columns.output > kMaxPixels / kMaxTaps) return {};

  Taps all{};
  all.height = rows.output, all.width = columns.output;
  all.row_stride = rows.stride, all.column_stride = columns.stride;
  all.pixels = batch * rows.output * columns.output;
  int planes = 0, trail = 0;
  for (size_t i = 0; i < phases.size(); ++i) {
    const Axis &height = phases[i].height.axis, &width = phases[i].width.axis;
    for (int plane = 0; plane < height.stride * width.stride; ++plane) {
      Plane found{plane / all.column_stride, plane % all.column_stride, all.count, 0};
      for (int index = 0; index < phases[i].taps(); ++index) {
        const Offset y = Offset::of(height, index / width.taps);
        const Offset x = Offset::of(width, index % width.taps);
        if (y.plane != found.y || x.plane != found.x) continue;
        const int distance = y.distance * all.width + x.distance;
        all.taps[all.count++] = {y.distance, x.distance, distance, index};
        all.lead = std::max(all.lead, -distance);
        all.rows_above = std::max(all.rows_above, -y.distance);
        all.columns_before = std::max(all.columns_before, -x.distance);
        trail = std::max(trail, distance);
        ++found.taps;
      }
      if (found.taps > 0) all.planes[planes++] = found;  // strided convolutions have one phase
    }
    std::fill(all.first_plane + i + 1, std::end(all.first_plane), planes);
  }
  all.span = all.lead + trail;
  for (Tap& tap : all.taps) tap.distance += all.lead;
  return all;
}

std::optional<PatchShape> PatchShape::of(const Taps& taps, int outputs) {
  PatchShape shape{};
  shape.line = taps.strided() ? taps.width : 1;
  // The first pixel may lie anywhere in its line.
  const int64_t lines = ceil_div(int64_t{shape.line} - 1 + outputs + taps.span, shape.line);
  if (lines * shape.line > kMaxPatchPasses * kPassBytes / kPatchRowBytes) return {};
  shape.boxes = ceil_div(lines, kLongestBox);
  if (taps.strided() && (shape.boxes > 1 || shape.line > kLongestBox)) return {};
  // A second box must start the swizzle's pattern of 8 rows anew.
  shape.box_lines = round_up(ceil_div(lines, shape.boxes), shape.boxes > 1 ? 8 : 1);
  shape.copied_bytes = shape.boxes * shape.box_lines * shape.line * kPatchRowBytes;
  shape.bytes = round_up(shape.copied_bytes, kPassBytes);
  return shape;
}

std::optional<DirectMemory> DirectMemory::of(const DirectProblem& problem, const Taps& taps,
                                             const DirectPlan& plan, int tensors,
                                             const Device& device) {
  const auto patch = PatchShape::of(taps, kTilePixels);
  if (!patch) return {};
  const int item = patch->bytes * tensors, step = plan.tile_columns * kStepBytes;
  const int first = kDataOffset + kDirectGroups * piece_bytes(plan.tile_columns, sizeof(float));
  const int room = device.shared_bytes - first;
  const auto with_weights = [&](bool resident, int bytes) {
    const bool one_stream = plan.one_stream && !resident;
    if (one_stream) bytes = std::min(kDirectGroups * bytes, kRingItems * step);
    const int all = resident || one_stream ? bytes : kDirectGroups * bytes;
    const int ring = (room - all) / kDirectGroups / kPassBytes * kPassBytes;
    return DirectMemory{resident, one_stream, first, bytes, first + all, ring};
  };

  const int spare =
      std::min(room / kDirectGroups - std::max(2 * item, kSmallestRing), kMostWeightBytes);
  DirectMemory memory =
      with_weights(false, std::clamp(spare / step, kFewestWeightSteps, kRingItems) * step);
  const int64_t all_weights = ceil_div(problem.channels, kStepBytes / 2) * taps.count * step;
  if (all_weights < room) {
    const DirectMemory resident = with_weights(true, all_weights);
    const int items = std::clamp(memory.ring_bytes / item, 1, 2);
    if (resident.ring_bytes >= std::max(items * item, kSmallestRing)) memory = resident;
  }
  if (memory.ring_bytes < std::max(item, kSmallestRing)) return {};
  return memory;
}

std::optional<DirectPlan> plan_direct(const DirectProblem& problem, const Device& device,
                                      bool other_tile, bool one_stream) {
  if (problem.dtype == DType::kFloat32 || !device.hopper) return {};
  const auto taps = Taps::of(problem.batch, problem.phases);
  if (!taps) return {};
  const int64_t row_tiles = ceil_div(taps->pixels, kTilePixels);

  std::vector<DirectPlan> plans;
  for (const int columns : {kWideTile, kNarrowTile, kNarrowTile / 2}) {
    const bool half_empty = columns >= kNarrowTile && 2 * problem.columns <= columns;
    DirectPlan plan{Loop::kWgmma, columns, to_index(ceil_div(problem.columns, columns))};
    const auto memory = DirectMemory::of(problem, *taps, plan, 1, device);
    if (half_empty || !memory) continue;
    plan.row_blocks = std::clamp<int64_t>(device.processors / plan.column_tiles, 1, row_tiles);
    plan.one_stream = one_stream && !memory->resident && row_tiles > plan.row_blocks;
    plans.push_back(plan);
  }
  if (plans.empty()) return {};
  const auto busiest_processor = [&](const DirectPlan& plan) {
    return ceil_div(plan.column_tiles, device.processors) * ceil_div(row_tiles, plan.row_blocks) *
           tile_cost(plan.tile_columns);
  };
  std::stable_sort(plans.begin(), plans.end(), [&](const DirectPlan& a, const DirectPlan& b) {
    return busiest_processor(a) < busiest_processor(b);
  });

  DirectPlan plan = plans[other_tile && plans.size() > 1];
  plan.loads_per_element =
      DirectMemory::of(problem, *taps, plan, problem.tensors, device)
          ? plan.column_tiles * patch_loads(*taps, *PatchShape::of(*taps, kTilePixels), kTilePixels)
          : kMustStage;
  return plan;
}

std::optional<WeightGradStage> WeightGradStage::of(const Taps& taps, const WeightGradPlan& plan,
                                                   int tensors, const Device& device) {
  for (const int pixels : {128, 64}) {
    const auto patch = PatchShape::of(taps, pixels);
    if (!patch) continue;
    const int patches = plan.blocks == kHaloBlocks ? taps.first_plane[1] : plan.blocks;
    const int gradient_bytes = pixels * plan.tile_rows * 2;
    const int bytes = patches * patch->bytes + tensors * gradient_bytes;
    if (kDataOffset + kFewestStages * bytes > device.shared_bytes) continue;
    return WeightGradStage{pixels, *patch, patches, gradient_bytes, bytes};
  }
  return {};
}

std::optional<Taps> weight_grad_taps(const WindowShape& shape) {
  return Taps::of(shape.batch, {{forward_phase(shape.height), forward_phase(shape.width)}});
}

std::optional<WeightGradPlan> plan_weight_grad(const WindowShape& shape, const Device& device) {
  if (shape.dtype == DType::kFloat32 || !device.hopper) return {};
  const auto taps = weight_grad_taps(shape);
  if (!taps) return {};

  WeightGradPlan plan{Loop::kWgmma};
  const int64_t patches = ceil_div(shape.in_channels, kPatchChannels);
  if (shape.taps() > 1) {
    plan.blocks = kHaloBlocks;
    plan.tile_rows = shape.out_channels <= kNarrowTile / 2 ? kNarrowTile / 2 : kNarrowTile;
    plan.column_tiles = to_index(patches * ceil_div(shape.taps(), kHaloBlocks));
  } else {
    plan.tile_rows = shape.out_channels <= kNarrowTile ? kNarrowTile : kWideTile;
    // Four blocks take about half as long again as two, since the gradient is loaded once.
    plan.blocks = 4;
    if (3 * ceil_div(patches, 4) > 2 * ceil_div(patches, 2) ||
        !WeightGradStage::of(*taps, plan, 1, device)) {
      plan.blocks = 2;
    }
    plan.column_tiles = to_index(ceil_div(patches, plan.blocks));
  }
  const auto stage = WeightGradStage::of(*taps, plan, 1, device);
  if (!stage) return {};
  plan.row_tiles = to_index(ceil_div(shape.out_channels, plan.tile_rows));
  plan.tap_columns = to_index(round_up(shape.in_channels, chunk_elements(shape.dtype)));
  // A step is the pixels of the largest stage.
  split_pixels(plan, ceil_div(taps->pixels, kTilePixels), device.processors, 1,
               kSplitCostInPixels / kTilePixels);

  plan.loads_per_gradient =
      WeightGradStage::of(*taps, plan, 2, device) ? plan.column_tiles : kMustStage;
  plan.loads_per_input = plan.row_tiles * ceil_div(shape.taps(), kHaloBlocks) *
                         patch_loads(*taps, stage->patch, stage->pixels);
  return plan;
}

}  // namespace pykernels::cuda::hopper
