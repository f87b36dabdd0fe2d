// The forward convolution and the data gradient on sm_90a; conv_direct.cu has the same product for
// other GPUs.
//
// One block stays on each multiprocessor. It owns one tile of columns and every row_blocks-th tile
// of kTilePixels pixels, in all phases. Its two consuming warpgroups take those tiles in turn and
// never wait for each other, so one's prologue and epilogue overlap the other's products. Each is
// fed by two producing threads, of activations and of weights, which run ahead into later tiles.
// With one stream of weights (plan.cuh), the first group's thread feeds both, and they keep pace.
#include "cuda/conv.cuh"
#include "cuda/hopper/epilogue.cuh"

namespace pykernels::cuda::hopper {
namespace {

constexpr int kThreads = (1 + kDirectGroups) * kGroupThreads;
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
constexpr int kStepChannels = kStepBytes / 2;

// The state in shared memory: a ring for each producer, and then single mbarriers.
constexpr int ring_state(int group, bool weights) {
  return kStateOffset + (2 * group + weights) * kRingStateBytes;
}
enum Barrier { kWeightsLoaded, kConsumersMet, kPatchRewritten };  // the last is one for each group
constexpr int kBarriersOffset = ring_state(kDirectGroups, false);
static_assert(kBarriersOffset + (kPatchRewritten + kDirectGroups) * kBarrierBytes <= kTableOffset);

PYKERNELS_DEVICE uint32_t barrier(int which) {
  return shared_address(kBarriersOffset + which * kBarrierBytes);
}

// A patch is multiplied in steps: its plane's taps at the first half of its channels, and then at
// the second. A plane's steps start at twice its first tap.
struct alignas(8) Step {
  uint32_t offset;  // in the patch
  uint32_t tap;     // its two bits among PatchSource::taps_inside
};

struct DirectJob {
  CUtensorMap x, grad;
  Operand input;
  PatchSource patches;
  PackedFilter filter;
  DirectMemory memory;
  int phases, columns, row_tiles, row_blocks, tile_steps;
  bool descending;
  Divisor column_tiles;
  Step steps[2 * kMaxTaps + 1];    // the main loop looks one ahead
  int filter_steps[2 * kMaxTaps];  // of the same in the packed filter, for the first patch
  int phase_taps[kMaxPhases];
  Scatter scatters[kMaxPhases];

  PYKERNELS_DEVICE int row_block() const { return column_tiles.divide(blockIdx.x).quotient; }
  PYKERNELS_DEVICE int column_tile() const { return column_tiles.divide(blockIdx.x).remainder; }

  template <class End>
  PYKERNELS_DEVICE End activations(int group) const {
    return {ring_state(group, false), memory.ring_offset + group * memory.ring_bytes,
            static_cast<uint32_t>(memory.ring_bytes)};
  }

  template <int kBytes>
  PYKERNELS_DEVICE SlotRing<kBytes> weights(int group) const {
    const int ring = memory.resident || memory.one_stream ? 0 : group;
    return {ring_state(ring, true), memory.weights_offset + ring * memory.weights_bytes,
            memory.weights_bytes / kBytes};
  }

  // Producers and consumers walk through the work with the same three functions.
  PYKERNELS_DEVICE int steps_of(int channel, const Plane& plane) const {
    return input.channels - channel > kStepChannels ? 2 * plane.taps : plane.taps;
  }

  template <class Body>
  PYKERNELS_DEVICE void for_each_tile(int group, Body body) const {
#pragma unroll 1
    for (int turn = row_block() + group * row_blocks; turn < row_tiles;
         turn += kDirectGroups * row_blocks) {
      const uint32_t pixel = (descending ? row_tiles - 1 - turn : turn) * kTilePixels;
#pragma unroll 1
      for (int phase = 0; phase < phases; ++phase) body(pixel, phase);
    }
  }

  template <class Body>
  PYKERNELS_DEVICE void for_each_patch(int phase, Body body) const {
    const Taps& taps = patches.taps;
#pragma unroll 1
    for (int channel = 0; channel < input.channels; channel += kPatchChannels) {
#pragma unroll 1
      for (int plane = taps.first_plane[phase]; plane < taps.first_plane[phase + 1]; ++plane) {
        body(channel, taps.planes[plane]);
      }
    }
  }
};

// Resident weights are what the first tile would have streamed, in the same order.
template <int kColumns>
PYKERNELS_DEVICE void produce_weights(const DirectJob& job, int group) {
  constexpr int kBytes = kColumns * kStepBytes;
  const char* first = job.filter.data + job.column_tile() * int64_t{kBytes};
  const bool resident = job.memory.resident;
  SlotRing<kBytes> ring = job.weights<kBytes>(group);
  const auto copy_phase = [&](uint32_t, int phase) {
    job.for_each_patch(phase, [&](int channel, const Plane& plane) {
      const int first_step = channel / kStepChannels * job.phase_taps[phase];
#pragma unroll 1
      for (int i = 0; i < job.steps_of(channel, plane); ++i) {
        const int64_t step = first_step + job.filter_steps[2 * plane.first_tap + i];
        const Item item = ring.next();
        if (!resident) {
          wait_for_phase(item.empty(), item.parity ^ 1);  // passes at once in the first lap
          arrive_expecting(item.full, kBytes);
        }
        copy_bytes(item.address, first + step * job.filter.step_pitch, kBytes,
                   resident ? barrier(kWeightsLoaded) : item.full);
      }
    });
  };
  if (group != 0 && (resident || job.memory.one_stream)) return;
  if (!resident) return job.for_each_tile(group, copy_phase);
  arrive_expecting(barrier(kWeightsLoaded), job.memory.weights_bytes);
#pragma unroll 1
  for (int phase = 0; phase < job.phases; ++phase) copy_phase(0, phase);
}

template <int kColumns, class Ending>
PYKERNELS_DEVICE void produce_activations(const DirectJob& job, const EndingJob<Ending>& ending,
                                          int group) {
  constexpr int kInputBytes = piece_bytes(kColumns, 2);
  const PatchSource& patches = job.patches;
  auto ring = job.activations<RingProducer>(group);
  job.for_each_tile(group, [&](uint32_t first_pixel, int phase) {
    const int line = patches.origin(first_pixel).line, tensors = job.input.tensors();
    job.for_each_patch(phase, [&](int channel, const Plane& plane) {
      const Item item =
          ring.claim(tensors * patches.shape.bytes, tensors * patches.shape.copied_bytes);
      patches.copy(item.address, job.x, channel, plane, line, item.full);
      if (tensors == 1) return;
      patches.copy(item.address + patches.shape.bytes, job.grad, channel, plane, line, item.full);
    });
    if (Ending::kInputs == 0 || ending.copied_inputs == 0) return;
    const uint32_t end = min(first_pixel + kTilePixels, patches.taps.pixels);
#pragma unroll 1
    for (uint32_t pixel = first_pixel; pixel < end; pixel += kPieceRows) {
      const int bytes = ending.copied_inputs * kInputBytes;
      const Item item = ring.claim(bytes, bytes);
#pragma unroll 1
      for (int i = 0; i < ending.copied_inputs; ++i) {
        copy_box(item.address + i * kInputBytes, ending.maps[i], job.column_tile() * kColumns,
                 pixel, item.full);
      }
    }
  });
}

// The main loop's view of one patch and its weights. A warp is alone on its scheduler for much of
// the time, so each step's addresses are worked out during the step before.
template <int kColumns>
class PatchSteps {
 public:
  static constexpr int kSlices = kStepChannels / kSliceDepth, kSliceBytes = 2 * kSliceDepth;
  static constexpr bool kTransposed = false;

  // `lane_row` is the unswizzled address that this lane reads at an offset of 0.
  PYKERNELS_DEVICE PatchSteps(const DirectJob& job, const Plane& plane, uint32_t lane_row,
                              const uint32_t (&inside)[kTileBlocks],
                              SlotRing<kColumns * kStepBytes>& weights)
      : job_(job),
        inside_(inside),
        lane_row_(pinned(lane_row)),
        weights_(weights),
        step_(2 * plane.first_tap) {
    locate();
  }

  PYKERNELS_DEVICE void read(uint32_t (&left)[kSlices][kTileBlocks][4]) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int block = 0; block < kTileBlocks; ++block) {
        load_matrices(left[slice][block], rows_[block] ^ slice * kSliceBytes);
      }
    }
    locate();
  }

  PYKERNELS_DEVICE uint64_t right() {
    before_ = latest_;
    latest_ = weights_.next();
    if (!job_.memory.resident) latest_.wait();
    return describe_matrix<kStepBytes>(latest_.address);
  }

  PYKERNELS_DEVICE void retire() const { before_.release(!job_.memory.resident); }
  PYKERNELS_DEVICE void retire_last() const { latest_.release(!job_.memory.resident); }

 private:
  PYKERNELS_DEVICE void locate() {
    const Step step = job_.steps[step_++];
    const uint32_t first = swizzle<kPatchRowBytes>(lane_row_ + step.offset);
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      rows_[block] = pinned(
          or_zeros((step.tap & ~inside_[block]) == 0, first, block * kBlockRows * kPatchRowBytes));
    }
  }

  const DirectJob& job_;
  const uint32_t (&inside_)[kTileBlocks];
  const uint32_t lane_row_;
  SlotRing<kColumns * kStepBytes>& weights_;
  int step_;
  uint32_t rows_[kTileBlocks];
  Item latest_{}, before_{};
};

// Of an odd number of tiles the first group has the last, whose weights the other must let pass.
template <int kBytes>
PYKERNELS_DEVICE void skip_weights_of_odd_tile(const DirectJob& job, SlotRing<kBytes>& weights) {
  if ((job.row_tiles - 1 - job.row_block()) / job.row_blocks % kDirectGroups != 0) return;
#pragma unroll 1
  for (int step = 0; step < job.tile_steps; ++step) {
    const Item item = weights.next();
    item.wait();
    item.release();
  }
}

template <class T, int kColumns, class Ending>
PYKERNELS_DEVICE void consume(const DirectJob& job, const EndingJob<Ending>& ending, int warp) {
  const int group = warp / kGroupWarps, lane = lane_index();
  const PatchSource& patches = job.patches;
  auto activations = job.activations<Ring>(group);
  auto weights = job.weights<kColumns * kStepBytes>(group);
  Epilogue<T, kColumns, Ending> epilogue(ending, warp, job.column_tile() * kColumns, job.columns,
                                         barrier(kConsumersMet));
  // The row that this lane names to ldmatrix in each block; epilogue.cuh explains the order.
  const int row = lane / 8 % 2 * kPieceRows + warp % kGroupWarps * kWarpRows + lane % 8;
  uint32_t rewrites = 0;

  // Waits for the patch and applies the prologue.
  const auto prepare = [&](const Item& item, int channel) {
    if (job.input.is_raw()) return item.wait();
    const Prologue<T> prologue{job.input, channel + rewritten_channel<kPatchRowBytes>(),
                               patches.shape.bytes};
    const auto terms = prologue.terms();  // on their way during the wait
    item.wait();
    prologue.apply(terms, rewritten_chunk(item.address),
                   first_passes(patches.shape.bytes / kPassBytes));
    fence_async_proxy();  // a later copy overwrites these stores
    arrive(barrier(kPatchRewritten + group));
    wait_for_phase(barrier(kPatchRewritten + group), rewrites++ % 2);
  };

  if (job.memory.resident) wait_for_phase(barrier(kWeightsLoaded), 0);
  job.for_each_tile(group, [&](uint32_t first_pixel, int phase) {
    const uint32_t inside[kTileBlocks] = {patches.taps_inside(first_pixel + row),
                                          patches.taps_inside(first_pixel + kBlockRows + row)};
    const uint32_t lane_offset =
        (patches.origin(first_pixel).skew + row) * kPatchRowBytes + lane / 16 * kChunkBytes;
    Sums<kTileBlocks, kColumns> sums;
    job.for_each_patch(phase, [&](int channel, const Plane& plane) {
      const Item item = activations.next(job.input.tensors() * patches.shape.bytes);
      prepare(item, channel);
      PatchSteps<kColumns> steps(job, plane, item.address + lane_offset, inside, weights);
      main_loop<T>(sums, steps, job.steps_of(channel, plane));
      steps.retire_last();
      item.release();
    });
    epilogue.drain(sums, activations, first_pixel, patches.taps.pixels - first_pixel, [&](int row) {
      const uint32_t pixel = first_pixel + row;
      if (!std::is_same_v<Ending, GateEnding> || job.phases == 1) return pixel;
      return job.scatters[phase].pixel(patches.raster.position(pixel));
    });
  });
  if (job.memory.one_stream && group != 0) skip_weights_of_odd_tile(job, weights);
  epilogue.publish(job.row_block());
}

template <class T, int kColumns, class Ending>
__global__ void __launch_bounds__(kThreads, 1)
    wgmma_direct_kernel(const __grid_constant__ DirectJob job,
                        const __grid_constant__ EndingJob<Ending> ending) {
  if constexpr (kCompilingForHopper) {
    const int warp = warp_index();
    prepare_shared_memory();
    if (warp < kGroupWarps) {
      const bool feeds_both = warp % 2 && job.memory.one_stream;
      Ring::init(ring_state(warp / 2, warp % 2), feeds_both ? kDirectWarps : kGroupWarps);
    }
    if (threadIdx.x == kGroupThreads) {
      init_barrier(barrier(kWeightsLoaded), 1);
      init_barrier(barrier(kConsumersMet), kDirectWarps);
      for (int group = 0; group < kDirectGroups; ++group) {
        init_barrier(barrier(kPatchRewritten + group), kGroupWarps);
      }
    }
    publish_barriers();
    follow_previous_kernel();

    if (warp < kGroupWarps) {
      shrink_registers<kProducerRegisters>();
      if (!elect_one()) return;
      if (warp % 2) return produce_weights<kColumns>(job, warp / 2);
      produce_activations<kColumns>(job, ending, warp / 2);
    } else {
      grow_registers<kConsumerRegisters>();
      consume<T, kColumns>(job, ending, warp - kGroupWarps);
    }
  } else {
    __trap();
  }
}

void list_steps(const Plane& plane, int first_step, int phase_taps, DirectJob& job) {
  for (int i = 0; i < 2 * plane.taps; ++i) {
    const int half = i / plane.taps, step = 2 * plane.first_tap + i;
    const Tap& tap = job.patches.taps.taps[plane.first_tap + i % plane.taps];
    const uint32_t offset = tap.distance * kPatchRowBytes + half * kStepBytes;
    job.steps[step] = {offset, job.patches.bits_of(tap)};
    job.filter_steps[step] = first_step + half * phase_taps + tap.index;
  }
}

template <class T, class Ending>
auto choose_kernel(int columns) {
  if (columns == kWideTile) return wgmma_direct_kernel<T, kWideTile, Ending>;
  if (columns == kNarrowTile) return wgmma_direct_kernel<T, kNarrowTile, Ending>;
  return wgmma_direct_kernel<T, kNarrowTile / 2, Ending>;
}

template <class Ending>
void launch_direct(Context& context, const TensorMaps& maps, DType dtype, const DirectPlan& plan,
                   const DirectJob& job, const Ending& ending) {
  EndingJob<Ending> end{};
  end.ending = ending;
  end.form = job.phases == 1 ? Forms<Ending>::of(ending) : kAnyForm;
  if constexpr (Ending::kInputs > 0) {
    for (int i = 0; i < Ending::kInputs && job.phases == 1; ++i) {
      const Tensor input = ending.input(i);
      if (!input) continue;
      end.offsets[i] = end.copied_inputs * piece_bytes(plan.tile_columns, 2);
      end.maps[end.copied_inputs++] =
          maps.matrix({input.data, 2 * input.stride, job.columns}, job.patches.taps.pixels,
                      plan.tile_columns, kPieceRows, false);
    }
  }
  if constexpr (kReduces<Ending>) {
    if (ending.totals())
      end.partials = end.partials.allocate(context, job.columns, plan.row_blocks);
  }
  const auto kernel = dtype == DType::kBFloat16 ? choose_kernel<BFloat16, Ending>(plan.tile_columns)
                                                : choose_kernel<Float16, Ending>(plan.tile_columns);
  const int64_t blocks = int64_t{plan.row_blocks} * plan.column_tiles;
  launch(context, kernel, {blocks, kThreads, job.memory.total()}, job, end);
  if constexpr (kReduces<Ending>) {
    if (end.partials) finish(context, end.partials, job.columns, 1, ending.totals());
  }
}

}  // namespace

void run_direct(Context& context, const DirectProblem& problem, const DirectPlan& plan,
                const Operand& input, const Filter& filter, ImageSize out,
                const DirectEnding& ending) {
  const Taps taps = Taps::of(problem.batch, problem.phases).value();
  const TensorMaps maps(context);

  DirectJob job{};
  job.input = input;
  job.patches = PatchSource::of(taps, PatchShape::of(taps, kTilePixels).value());
  job.x = maps.patches({input.x, input.x_pitch, input.channels}, taps, job.patches.shape);
  if (input.grad) {
    job.grad =
        maps.patches({input.grad, input.grad_pitch, input.channels}, taps, job.patches.shape);
  }
  job.filter = pack_filter(context, filter, problem.dtype, problem.phases);
  job.memory = DirectMemory::of(problem, taps, plan, input.tensors(), Device::of(context)).value();
  job.phases = problem.phases.size();
  job.columns = to_index(problem.columns);
  job.row_tiles = ceil_div(taps.pixels, kTilePixels);
  job.row_blocks = plan.row_blocks;
  job.tile_steps = taps.count * job.filter.channel_steps;
  // L2 still holds what the last kernel touched last. Networks alternate 1x1 and larger filters,
  // and a data gradient follows a weight gradient, which descends.
  job.descending = taps.count > 1 && !std::holds_alternative<GateEnding>(ending);
  job.column_tiles = Divisor::of(plan.column_tiles);
  for (int i = 0, first_step = 0; i < job.phases; ++i) {
    job.phase_taps[i] = problem.phases[i].taps();
    for (int plane = taps.first_plane[i]; plane < taps.first_plane[i + 1]; ++plane) {
      list_steps(taps.planes[plane], first_step, job.phase_taps[i], job);
    }
    job.scatters[i] = Scatter::of(problem.phases[i], out);
    first_step += job.phase_taps[i] * job.filter.channel_steps;
  }
  std::visit([&](const auto& end) { launch_direct(context, maps, problem.dtype, plan, job, end); },
             ending);
}

}  // namespace pykernels::cuda::hopper
