#include "cpu/depthwise_sweep.h"

#include <array>

namespace pykernels::cpu {
namespace {

// Each of the kPixels + kTaps - 1 values under a block is loaded once, for all the taps that see
// it.
template <int kTaps, int kPixels>
void convolve_blocks(const Sweep& given, int64_t blocks, int vectors, const Vec* patch,
                     const Vec* filter, Vec* tile, Lookahead& lookahead) {
  const Sweep sweep = given;
  for (int64_t row = 0; row < sweep.rows; ++row) {
    const int64_t top = row * sweep.row_step;
    const int64_t first = std::max<int64_t>(sweep.present.begin - top, 0);
    const int64_t count = std::min(sweep.present.end - top, sweep.tap_rows) - first;
    for (int vector = 0; vector < vectors; ++vector) {
      const Vec* corner = patch + (top + first) * sweep.patch.down + vector;
      Vec* out = tile + row * sweep.tile.down + vector;
      for (int64_t block = 0; block < blocks; ++block, corner += kPixels * sweep.patch.across) {
        lookahead.take(1).turn();
        Vec sums[kPixels];
        unroll<kPixels>([&](int i) PYKERNELS_LAMBDA { sums[i] = Vec{}; });
        if (const Vec* earlier = out; sweep.adds) {
          unroll<kPixels>([&](int i) PYKERNELS_LAMBDA {
            sums[i] = *std::exchange(earlier, opaque(earlier + sweep.tile.across));
          });
        }
        const Vec *line = corner, *taps = filter + first * sweep.filter.down + vector;
        for (int64_t left = count; left > 0; --left) {
          Vec weights[kTaps];
          unroll<kTaps>([&](int t)
                            PYKERNELS_LAMBDA { weights[t] = taps[t * sweep.filter.across]; });
          const Vec* under = line;
          unroll<kPixels + kTaps - 1>([&](int place) PYKERNELS_LAMBDA {
            const Vec value = in_register(*under);
            under = opaque(under + sweep.patch.across);
            unroll<kTaps>([&](int t) PYKERNELS_LAMBDA {
              if (place >= t && place - t < kPixels) sums[place - t] += value * weights[t];
            });
          });
          line += sweep.patch.down, taps += sweep.filter.down;
        }
        unroll<kPixels>([&](int i) PYKERNELS_LAMBDA {
          *std::exchange(out, opaque(out + sweep.tile.across)) = sums[i];
        });
      }
    }
  }
}

template <int kTaps>
void correlate_rows(const Sweep& given, int vectors, const Vec* patch, const Vec* tile, Vec* totals,
                    Lookahead& lookahead) {
  // Neighbouring pixels have sums of their own, so that none waits for another.
  constexpr int kPixels = std::clamp((kRegisters - 4) / (2 * kTaps), 1, 4);
  const Sweep sweep = given;
  for (int64_t tap_row = 0; tap_row < sweep.tap_rows; ++tap_row) {
    const int64_t first = std::max<int64_t>(sweep.present.begin - tap_row, 0);
    const int64_t end = std::min(sweep.present.end - tap_row, sweep.rows);
    for (int vector = 0; vector < vectors; ++vector) {
      Vec sums[kPixels * kTaps];
      unroll<kPixels * kTaps>([&](int i) PYKERNELS_LAMBDA { sums[i] = Vec{}; });
      for (int64_t row = first; row < end; ++row) {
        lookahead.take(1).turn();
        const Vec* line = patch + (row + tap_row) * sweep.patch.down + vector;
        const Vec* next = tile + row * sweep.tile.down + vector;
        const auto add = [&]<int kCount>(std::integral_constant<int, kCount>) PYKERNELS_LAMBDA {
          Vec inputs[kCount];
          unroll<kCount>([&](int i) PYKERNELS_LAMBDA {
            inputs[i] = *std::exchange(next, opaque(next + sweep.tile.across));
          });
          const Vec* under = std::exchange(line, line + kCount * sweep.patch.across);
          unroll<kCount + kTaps - 1>([&](int place) PYKERNELS_LAMBDA {
            const Vec value = in_register(*under);
            under = opaque(under + sweep.patch.across);
            unroll<kCount>([&](int i) PYKERNELS_LAMBDA {
              if (place >= i && place - i < kTaps) sums[i * kTaps + place - i] += value * inputs[i];
            });
          });
        };
        int64_t left = sweep.columns;
        for (; left >= kPixels; left -= kPixels) add(std::integral_constant<int, kPixels>{});
        unroll<kPixels>([&](auto count) PYKERNELS_LAMBDA {
          if constexpr (count > 0) {
            if (left == count) add(count);
          }
        });
      }
      unroll<kTaps>([&](int t) PYKERNELS_LAMBDA {
        unroll<kPixels - 1>([&](int i) PYKERNELS_LAMBDA { sums[t] += sums[(i + 1) * kTaps + t]; });
        totals[tap_row * sweep.filter.down + t * sweep.filter.across + vector] += sums[t];
      });
    }
  }
}

constexpr auto kConvolvers = []<int... i>(std::integer_sequence<int, i...>) {
  return std::array{convolve_blocks<i / kSweepPixels + 1, i % kSweepPixels + 1>...};
}(std::make_integer_sequence<int, kSweepTaps * kSweepPixels>{});

constexpr auto kCorrelators = []<int... i>(std::integer_sequence<int, i...>) {
  return std::array{correlate_rows<i + 1>...};
}(std::make_integer_sequence<int, kSweepTaps>{});

}  // namespace

void convolve(const Sweep& sweep, int vectors, const Vec* patch, const Vec* filter, Vec* tile,
              Lookahead& lookahead) {
  // Blocks of two neighbouring sizes cover a row exactly.
  const int blocks = ceil_div(sweep.columns, kSweepPixels);
  const int pixels = int(sweep.columns) / blocks, longer = int(sweep.columns) % blocks;
  const auto run = [&](int count, int size, int64_t column) {
    kConvolvers[(sweep.taps - 1) * kSweepPixels + size - 1](
        sweep, count, vectors, patch + sweep.patch.first + column * sweep.patch.across,
        filter + sweep.filter.first, tile + sweep.tile.first + column * sweep.tile.across,
        lookahead);
  };
  if (longer) run(longer, pixels + 1, 0);
  run(blocks - longer, pixels, longer * (pixels + 1));
}

void correlate(const Sweep& sweep, int vectors, const Vec* patch, const Vec* tile, Vec* sums,
               Lookahead& lookahead) {
  kCorrelators[sweep.taps - 1](sweep, vectors, patch + sweep.patch.first, tile + sweep.tile.first,
                               sums + sweep.filter.first, lookahead);
}

}  // namespace pykernels::cpu
