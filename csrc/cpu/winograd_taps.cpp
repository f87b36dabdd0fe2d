// A chunk of channels at a time, the taps are transformed down their columns into L1, and from
// there along their rows in registers. Both steps only add, which leaves the multiply-add units to
// the products where there are spare adders. The transform's factors scale the sums instead.
#include "cpu/winograd_taps.h"

#include <cmath>

#include "cpu/costs.h"
#include "cpu/product_math.h"

namespace pykernels::cpu {
namespace {

constexpr int kVectors = PackedTaps::kVectors, kColumns = PackedTaps::kColumns;
constexpr int kGroup = PackedTaps::kGroup, kSide = 6, kChunk = 64;
constexpr int kRowFloats = 3 * kColumns, kChannelFloats = 3 * kRowFloats;
constexpr float kFactors[kSide] = {1, -1.f / 3, 1.f / 3, 1.f / 15, -4.f / 15, 1};

// The filter's transform in winograd_transforms.h, over kFactors. tap(i) loads, which spares
// registers.
template <int kPoint, class Tap>
PYKERNELS_INLINE Vec at_point(Tap tap) {
  const auto twice = [](Vec v) PYKERNELS_LAMBDA { return v + v; };
  if constexpr (kPoint == 0) return tap(0);
  if constexpr (kPoint == 1) return (tap(0) + tap(2)) + tap(1);
  if constexpr (kPoint == 2) return (tap(0) + tap(2)) - tap(1);
  if constexpr (kPoint == 3) return twice(twice(tap(2)) + tap(1)) + tap(0);
  if constexpr (kPoint == 4) return twice(twice(tap(0)) - tap(1)) + tap(2);
  return tap(2);
}

// Rows kFirst and kFirst + 1 of the points, each as [channel][tap][vector].
template <int kFirst>
void transform_down(const float* taps, int channels, float (&rows)[2][kChunk * kRowFloats]) {
  for (int c = 0; c < channels; ++c, taps += kChannelFloats) {
    unroll<3 * kVectors>([&](int i) PYKERNELS_LAMBDA {
      const auto tap = [&](int row)
                           PYKERNELS_LAMBDA { return load(taps + row * kRowFloats + i * kLanes); };
      const Vec first = at_point<kFirst>(tap), second = at_point<kFirst + 1>(tap);
      store(rows[0] + c * kRowFloats + i * kLanes, first);
      store(rows[1] + c * kRowFloats + i * kLanes, second);
    });
  }
}

// What the products of a chunk share.
struct Chunk {
  int channels;
  bool adds;
  int64_t inputs_pitch, sums_pitch;
  const char* ahead;  // in the next chunk
  int64_t pace;       // of its prefetches
};

// Some points of one row, from kFirst on, for a group of tiles.
template <int kFirst, int kPoints>
__attribute__((noinline)) void multiply_points(Chunk& chunk, const float* taps, int64_t taps_pitch,
                                               const float* inputs, float* sums, float factor,
                                               Lookahead::Stream stream) {
  Vec tile[kPoints][kGroup][kVectors] = {};
  const float* a[kPoints];
  unroll<kPoints>([&](int j)
                      PYKERNELS_LAMBDA { a[j] = inputs + (kFirst + j) * chunk.inputs_pitch; });
  const char* ahead = chunk.ahead;
  const int64_t pace = chunk.pace;
  for (int left = chunk.channels; left > 0; left -= kLanes) {
    stream.turn();
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane, taps += taps_pitch, ahead += 2 * pace) {
      prefetch(ahead);
      prefetch(ahead + pace);
      unroll<kPoints>([&](auto j) PYKERNELS_LAMBDA {
        if (kFirst + j == 3 || kFirst + j == 4) taps = opaque(taps);
        Vec filter[kVectors];
        unroll<kVectors>([&](int v) PYKERNELS_LAMBDA {
          filter[v] = at_point<kFirst + j()>(
              [&](int i) PYKERNELS_LAMBDA { return load(taps + i * kColumns + v * kLanes); });
        });
        unroll<kGroup>([&](int t) PYKERNELS_LAMBDA {
          const Vec value = broadcast(a[j][t * kLanes + lane]);
          unroll<kVectors>([&](int v)
                               PYKERNELS_LAMBDA { add_product(tile[j][t][v], value, filter[v]); });
        });
      });
    }
    unroll<kPoints>([&](int j) PYKERNELS_LAMBDA { a[j] += kTileRows * kLanes; });
  }
  chunk.ahead = ahead;
  const auto finish = [&, pitch = chunk.sums_pitch](bool adds) PYKERNELS_LAMBDA {
    unroll<kPoints>([&](int j) PYKERNELS_LAMBDA {
      float* const point = sums + (kFirst + j) * pitch;
      const Vec scale = broadcast(factor * kFactors[kFirst + j]);
      unroll<kGroup * kVectors>([&](int i) PYKERNELS_LAMBDA {
        const Vec v = tile[j][i / kVectors][i % kVectors] * scale;
        store(point + i * kLanes, adds ? v + load(point + i * kLanes) : v);
      });
    });
  };
  chunk.adds ? finish(true) : finish(false);
}

int64_t groups_of(const TileBlock& block) { return ceil_div(block.entries().size(), kGroup); }

}  // namespace

PackedTaps::PackedTaps(const ConvProblem& problem)
    : problem_(problem),
      channels_(round_up(problem.channels(), kLanes)),
      panels_(ceil_div(problem.columns(), kColumns)),
      panel_size_(channels_ * kChannelFloats) {
  const WindowShape& shape = problem.shape;
  const bool suits = kRegisters >= 32 && problem.packed && problem.is_square(3, 1) &&
                     shape.groups == 1 && shape.height.dilation * shape.width.dilation == 1 &&
                     shape.dtype == DType::kFloat32 && problem.channels() >= 16 &&
                     problem.columns() > kLanes;
  if (!suits) panels_ = 0;
}

void PackedTaps::pack(float* out, Context& context) const {
  if (panels_ == 0) return;
  const int64_t channels = problem_.channels();
  float* const scratch = context.allocate<float>(filter_size(9 * channels, kColumns));
  std::fill_n(out, size(), 0.f);
  for_each_block({0, problem_.columns()}, kColumns, [&](Range columns) {
    const Matrix taps = read_filter(problem_.filter(), {{0, channels}, columns}, scratch);
    float* const panel = out + columns.begin / kColumns * panel_size_;
    for (int64_t v = 0; v * kLanes < columns.size(); ++v) {
      for (int64_t row = 0; row < 9 * channels; ++row) {
        store(panel + row % channels * kChannelFloats + row / channels * kColumns + v * kLanes,
              load(taps.data + v * taps.run_pitch + row * kLanes));
      }
    }
  });
}

std::optional<ConvPlan> PackedTaps::plan(Machine machine, double rival) const {
  // For each vector of a product, and of the taps.
  const double product_cost = machine.has_spare_adders ? 1.1 : 1.6;
  constexpr double kTapCost = 11;
  if (panels_ == 0) return {};
  const Tiles tiles(problem_, kF4x3);
  const auto side = [](const TileAxis& axis) { return kSide - 1 + 1. * axis.whole / axis.count; };
  const double points = side(tiles.height) * side(tiles.width);  // of an average tile
  // The inputs of a block get most of L2.
  const int64_t tile_bytes = kSide * kSide * channels_ * sizeof(float);
  const int64_t tallest = std::clamp<int64_t>(
      machine.l2_bytes * 3 / 5 / tile_bytes / kTileRows * kTileRows, kTileRows, 16);
  std::optional<ConvPlan> best;
  for (int64_t parts = 1; parts <= std::min(panels_, machine.threads); parts *= 2) {
    const int64_t panels = ceil_div(panels_, parts), blocks_across = ceil_div(panels_, panels);
    const int64_t splits =
        std::min(machine.threads / blocks_across, ceil_div(tiles.count(), kGroup));
    const int64_t rows = ceil_div(tiles.count(), splits), blocks = ceil_div(rows, tallest);
    const double taps = 9. * kVectors * channels_ * panels;
    const double products = product_cost * taps * points / 9 * round_up(rows, kGroup);
    const double cost =
        blocks * std::hypot(products / blocks + kTapCost * taps, kMemoryCost * taps / 2) +
        kPointCost * kSide * kSide * rows * (channels_ / kLanes + kVectors * panels) +
        (splits * blocks_across > 1 ? kWakingCost : 0);
    if (cost >= (best ? best->cost : rival)) continue;
    best = {.algorithm = {&kF4x3, {.deepest = channels_}},
            .splits = splits,
            .job_channels = problem_.channels(),
            .job_columns = panels * kColumns,
            .row_block = round_up(ceil_div(rows, blocks), kGroup),
            .column_block = kColumns,
            .is_one_block = true,
            .cost = cost};
  }
  return best;
}

int64_t PackedTaps::turns(const TileBlock& block) const {
  return 2 * (kSide - 1) * groups_of(block) * (channels_ / kLanes);
}

void PackedTaps::multiply(const float* packed, int64_t column, const TileBlock& block,
                          const Points& points, Lookahead& lookahead) const {
  const float* taps = packed + column / kColumns * panel_size_;
  Chunk chunk{.inputs_pitch = points.inputs_pitch, .sums_pitch = points.sums_pitch};
  chunk.pace = ceil_div(kChannelFloats * sizeof(float), 4 * (kSide - 1) * groups_of(block));
  alignas(Vec) float rows[2][kChunk * kRowFloats];
  for_each_block({0, channels_}, kChunk, [&](Range channels) {
    const auto multiply_row = [&](int row, const float* values, int64_t pitch) {
      const Range all = block.slots_with(kF4x3.terms()[row * kSide]);
      const Range whole = block.slots_with(kF4x3.terms()[row * kSide + kSide - 1]);
      for (int64_t slot = 0; slot < all.end; slot += kGroup) {
        const float* inputs = points.inputs.unit(0, slot / kTileRows) + kHeader +
                              slot % kTileRows * kLanes + channels.begin * kTileRows +
                              row * kSide * points.inputs_pitch;
        float* sums = points.sums + slot * kColumns + row * kSide * points.sums_pitch;
        const bool needs_last = slot < whole.end && whole.begin < slot + kGroup;
        for (const auto part :
             {multiply_points<0, 3>, needs_last ? multiply_points<3, 3> : multiply_points<3, 2>})
          part(chunk, values, pitch, inputs, sums, kFactors[row],
               lookahead.take(chunk.channels / kLanes));
      }
    };
    const float* const next = taps + channels.size() * kChannelFloats;
    chunk.channels = channels.size(), chunk.adds = channels.begin > 0;
    chunk.ahead = reinterpret_cast<const char*>(next);
    transform_down<1>(taps, chunk.channels, rows);
    for (int row : {1, 2}) multiply_row(row, rows[row - 1], kRowFloats);
    transform_down<3>(taps, chunk.channels, rows);
    for (int row : {3, 4}) multiply_row(row, rows[row - 3], kRowFloats);
    multiply_row(0, taps, kChannelFloats);
    multiply_row(5, taps + 2 * kRowFloats, kChannelFloats);
    taps = next;
  });
}

}  // namespace pykernels::cpu
