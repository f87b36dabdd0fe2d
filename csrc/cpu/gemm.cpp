// Paired arithmetic is Winograd's inner product of 1968:
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
// The last two terms belong to a row or a column alone, so packing sums them. With a plain product
// after each pair, two adders and two multiply-add units are all busy, and do the work of three.
//
// Its rounding errors are relative to the norms of the row and the column, which packing makes
// alike. That is as good as plain arithmetic unless the results are far smaller than those norms
// suggest. Each tile checks this for each of its rows and columns, and if need be starts again.
//
// In fixed point the same identity is exact, and it is rounding to integers that errs relative to
// the norms. The check is the same, and a tile that fails it starts again from the fp32 values.
#include "cpu/gemm.h"

#include <array>

#include "cpu/product_math.h"

namespace pykernels::cpu {
namespace {

constexpr int kShortRunTurns = 2;

// What the tiles of one slice of one panel share.
struct Panel {
  const float *a, *b;
  int64_t a_pitch, b_pitch, c_pitch;
  int turns, last_steps;
  int run_turns;  // after which the sums are set aside
  bool accumulate;
  int64_t ahead_bytes;  // of the next panel, to prefetch in each turn
};

template <Arithmetic kArithmetic, bool kByRows, int kRows, int kVectors>
struct RegisterTile {
  Vec sums[kRows][kVectors];
  const float *a, *b[kVectors];

  template <class Body>
  static PYKERNELS_INLINE void each(Body body) {
    unroll<kRows>([&](int i) PYKERNELS_LAMBDA {
      unroll<kVectors>([&](int j) PYKERNELS_LAMBDA { body(i, j); });
    });
  }

  PYKERNELS_INLINE Vec left(int row, int step) const {
    return broadcast(kByRows ? a[(step / kLanes * kTileRows + row) * kLanes + step % kLanes]
                             : a[step * kLanes + row]);
  }

  PYKERNELS_INLINE std::array<Vec, kVectors> right(int step) const {
    std::array<Vec, kVectors> vectors;
    unroll<kVectors>([&](int j) PYKERNELS_LAMBDA { vectors[j] = load(b[j] + step * kLanes); });
    return vectors;
  }

  PYKERNELS_INLINE void single(int step) {
    const auto columns = right(step);
    unroll<kRows>([&](int i) PYKERNELS_LAMBDA {
      const Vec value = left(i, step);
      unroll<kVectors>([&](int j) PYKERNELS_LAMBDA {
        if constexpr (kArithmetic == Arithmetic::kDot) {
          add_bf16_products(sums[i][j], value, columns[j]);
        } else if constexpr (kArithmetic == Arithmetic::kFixed) {
          add_int16_products(sums[i][j], value, columns[j]);
        } else {
          add_product(sums[i][j], value, columns[j]);
        }
      });
    });
  }

  template <bool kNegated>
  PYKERNELS_INLINE void triple(int step) {
    const auto b0 = right(step), b1 = right(step + 1), b2 = right(step + 2);
    unroll<kRows>([&](int i) PYKERNELS_LAMBDA {
      const Vec a0 = left(i, step), a1 = left(i, step + 1), a2 = left(i, step + 2);
      unroll<kVectors>([&](int j) PYKERNELS_LAMBDA {
        if constexpr (kArithmetic == Arithmetic::kFixed) {
          add_int16_products(sums[i][j], a2, b2[j]);
          add_int16_pair(sums[i][j], a0, a1, b0[j], b1[j]);
        } else {
          add_product(sums[i][j], a2, b2[j]);
          add_pair<kNegated>(sums[i][j], a0, a1, b0[j], b1[j]);
        }
      });
    });
  }

  PYKERNELS_INLINE void advance(int64_t a_floats, int steps) {
    a = opaque(a + a_floats);
    unroll<kVectors>([&](int j) PYKERNELS_LAMBDA { b[j] = opaque(b[j] + steps * kLanes); });
  }

  PYKERNELS_INLINE void add(const Vec* others) {
    each([&](int i, int j) PYKERNELS_LAMBDA { sums[i][j] += others[i * kVectors + j]; });
  }

  template <bool kPairs>
  PYKERNELS_INLINE void accumulate(const Panel& panel, const char* ahead,
                                   Lookahead::Stream stream) {
    constexpr bool kHasRuns = kByRows && Format{kArithmetic}.values_per_step() == 1;
    Vec room[kRows * kVectors], *const aside = opaque(room);
    // With pairs, the first to go aside is the bias, which is as large as the sum of a long run.
    int run_end = panel.turns - (kPairs && panel.turns > panel.run_turns ? 0 : panel.run_turns);
    bool has_aside = false;
    if (panel.turns == 0) stream.turn();
    for (int turn = panel.turns; turn > 0; --turn) {
      if (kHasRuns && turn == run_end) {
        if (std::exchange(has_aside, true)) add(aside);
        each([&](int i, int j)
                 PYKERNELS_LAMBDA { aside[i * kVectors + j] = std::exchange(sums[i][j], Vec{}); });
        run_end -= panel.run_turns;
      }
      stream.turn();
      const char* line = std::exchange(ahead, ahead + panel.ahead_bytes);
      for (; line < ahead; line = opaque(line + 2 * kLine)) {
        prefetch(line);
        prefetch(line + kLine);
      }
      if constexpr (kPairs) {
        unroll<kTriples>([&](auto t) PYKERNELS_LAMBDA { triple<pair_is_negated(t())>(3 * t); });
        single(3 * kTriples);
      } else {
        unroll<kTurnSteps>([&](int step) PYKERNELS_LAMBDA { single(step); });
      }
      advance(kTurnSteps * (kByRows ? kTileRows : kLanes), kTurnSteps);
    }
#pragma GCC unroll 1
    for (int step = 1; step <= panel.last_steps; ++step) {
      single(0);
      advance(!kByRows ? kLanes : step % kLanes ? 1 : (kTileRows - 1) * kLanes + 1, 1);
    }
    if (has_aside) add(aside);
  }

  PYKERNELS_INLINE bool is_trusted(const Panel& panel, const float* header) const {
    bool trusted = true;
    unroll<kRows>([&](int i) PYKERNELS_LAMBDA {
      trusted = trusted && any_at_least(larger_size(sums[i][0], sums[i][kVectors - 1]),
                                        broadcast(header[kLeast + i]));
    });
    unroll<kVectors>([&](int j) PYKERNELS_LAMBDA {
      Vec peak = larger_size(sums[0][j], sums[1][j]);
      unroll<kRows - 2>([&](int i) PYKERNELS_LAMBDA { peak = larger_size(peak, sums[i + 2][j]); });
      trusted = trusted && all_at_least(peak, load(panel.b + j * panel.b_pitch + kLeast));
    });
    return trusted;
  }
};

// `header` is at the lane of the tile's first row. Without kPairs, factors packed for paired
// fp32 are multiplied plainly. That cannot fail.
template <Arithmetic kArithmetic, bool kPairs, bool kByRows, int kRows, int kVectors>
__attribute__((noinline)) bool multiply_tile(const Panel& panel, const float* header, float* c,
                                             const char* ahead, Lookahead::Stream stream) {
  RegisterTile<kArithmetic, kByRows, kRows, kVectors> tile;
  const auto b_header = [&](int j, HeaderField field)
                            PYKERNELS_LAMBDA { return load(panel.b + j * panel.b_pitch + field); };
  tile.a = header + kHeader;
  unroll<kVectors>([&](int j)
                       PYKERNELS_LAMBDA { tile.b[j] = panel.b + j * panel.b_pitch + kHeader; });
  tile.each([&](int i, int j) PYKERNELS_LAMBDA {
    if constexpr (kArithmetic == Arithmetic::kFixed) {
      tile.sums[i][j] = add_int32(b_header(j, kBias), broadcast(header[kBias + i]));
    } else {
      tile.sums[i][j] = kPairs ? b_header(j, kBias) + header[kBias + i] : Vec{};
    }
  });
  const auto each_of_c = [&, pitch = panel.c_pitch](auto body) PYKERNELS_LAMBDA {
    float* row = opaque(c);
    tile.each([&](int i, int j) PYKERNELS_LAMBDA {
      if (i > 0 && j == 0) row = opaque(row + pitch);
      body(i, j, row + j * kLanes);
    });
  };
  if (panel.accumulate)
    each_of_c([](int, int, float* at) PYKERNELS_LAMBDA { __builtin_prefetch(at); });
  tile.template accumulate<kPairs>(panel, ahead, stream);
  if constexpr (kArithmetic == Arithmetic::kFixed) {
    tile.each([&](int i, int j) PYKERNELS_LAMBDA {
      tile.sums[i][j] = __builtin_convertvector((Ints)tile.sums[i][j], Vec);
    });
  }
  if constexpr (kPairs) {
    if (!tile.is_trusted(panel, header)) [[unlikely]]
      return false;
  }

  Vec unscale[kVectors];
  unroll<kVectors>([&](int j) PYKERNELS_LAMBDA { unscale[j] = b_header(j, kUnscale); });
  const auto finish = [&](bool adds) PYKERNELS_LAMBDA {
    each_of_c([&](int i, int j, float* at) PYKERNELS_LAMBDA {
      Vec v = tile.sums[i][j];
      if constexpr (Format{kArithmetic}.has_pairs()) v = v * header[kUnscale + i] * unscale[j];
      store(at, adds ? v + load(at) : v);
    });
  };
  panel.accumulate ? finish(true) : finish(false);
  return true;
}

using TileFunction = bool (*)(const Panel&, const float*, float*, const char*, Lookahead::Stream);

template <Arithmetic kArithmetic, bool kPairs, bool kByRows, int kVectors, int kRows = kTileRows>
PYKERNELS_INLINE TileFunction tile_function(int64_t rows) {
  constexpr int kFewer = kRows - (kByRows ? 2 : 4);
  if constexpr (kFewer > 0) {
    if (rows <= kFewer) return tile_function<kArithmetic, kPairs, kByRows, kVectors, kFewer>(rows);
  }
  return multiply_tile<kArithmetic, kPairs, kByRows, kRows, kVectors>;
}

// A single vector of columns is bound by loads, so it joins the last panel if there are registers.
template <Arithmetic kArithmetic>
constexpr int kMostVectors = kTileVectors + (kLanes == 16 && !Format{kArithmetic}.has_pairs());

// `plain` is the panel for tiles that are done without pairs.
template <Arithmetic kArithmetic, bool kByRows, int kVectors = kMostVectors<kArithmetic>>
PYKERNELS_INLINE void multiply_panel(const Panel& panel, const Panel& plain, int64_t vectors,
                                     int64_t count, float* c, const char* ahead,
                                     Lookahead& lookahead) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) {
      return multiply_panel<kArithmetic, kByRows, kVectors - 1>(panel, plain, vectors, count, c,
                                                                ahead, lookahead);
    }
  }
  constexpr bool kIsFixed = kArithmetic == Arithmetic::kFixed;
  constexpr bool kPairs = kIsFixed || (kArithmetic == Arithmetic::kPaired && kVectors == 2);
  constexpr Arithmetic kPlainly = kIsFixed ? Arithmetic::kPlain : kArithmetic;
  int failures = 0;  // in a row; after two, the rest is unlikely to do better
  for (uint64_t row = 0; row < uint64_t(count); row += kTileRows) {
    const auto header = [&](const Panel& of) PYKERNELS_LAMBDA {
      return kByRows ? of.a + row / kTileRows * of.a_pitch
                     : of.a + row / kLanes * of.a_pitch + row % kLanes;
    };
    const int64_t rows = count - row;
    const bool pairs = kPairs && failures < 2;
    Lookahead::Stream stream = lookahead.take(std::max((pairs ? panel : plain).turns, 1));
    bool done = false;
    if (pairs) {
      done = tile_function<kArithmetic, kPairs, kByRows, kVectors>(rows)(panel, header(panel), c,
                                                                         ahead, stream);
      failures = done ? 0 : failures + 1;
      stream.pace = 0;
    }
    if (!done)
      tile_function<kPlainly, false, kByRows, kVectors>(rows)(plain, header(plain), c, ahead,
                                                              stream);
    c += kTileRows * panel.c_pitch;
    ahead += panel.turns * panel.ahead_bytes;
  }
}

template <Arithmetic kArithmetic, bool kByRows>
void multiply_slices(const Product& product, Lookahead& lookahead) {
  constexpr bool kIsFixed = kArithmetic == Arithmetic::kFixed;
  const Factor a = product.a.as_multiplied(), b = product.b.as_multiplied();
  const int64_t vectors = ceil_div(b.count, kLanes);
  const int lines = product.next_b ? kTileVectors * kTurnSteps * sizeof(Vec) / kLine : 0;
  const int64_t ahead_bytes = lines ? kLine * ceil_div(lines, ceil_div(a.count, kTileRows)) : 0;
  for (int64_t slice = 0, left = a.depth; left > 0; ++slice, left -= a.slice_depth) {
    const int depth = std::min(left, a.slice_depth);
    for (int64_t first = 0, count; first < vectors; first += count) {
      count = std::min<int64_t>(kTileVectors, vectors - first);
      if (vectors - first == kTileVectors + 1) {
        count = kTileVectors > 2 ? kTileVectors - 1 : kMostVectors<kArithmetic>;
      }
      const auto panel_of = [&](const Factor& a, const Factor& b, unsigned steps,
                                int64_t ahead_bytes) PYKERNELS_LAMBDA {
        return Panel{a.unit(slice, 0),
                     b.unit(slice, first),
                     a.unit_pitch,
                     b.unit_pitch,
                     product.c_pitch,
                     int(steps / kTurnSteps),
                     int(steps % kTurnSteps),
                     product.in_short_runs ? kShortRunTurns : int(steps / kTurnSteps),
                     product.accumulate || slice > 0,
                     ahead_bytes};
      };
      const Panel panel =
          panel_of(a, b, ceil_div(depth, Format{kArithmetic}.values_per_step()), ahead_bytes);
      const Panel exact = panel_of(product.a, product.b, depth, 0);
      const float* next = first + count < vectors ? b.unit(slice, first + count)
                          : left > depth          ? b.unit(slice + 1, 0)
                                                  : product.next_b;
      multiply_panel<kArithmetic, kByRows>(panel, kIsFixed ? exact : panel, count, a.count,
                                           product.c + first * kLanes,
                                           reinterpret_cast<const char*>(next), lookahead);
    }
  }
}

}  // namespace

void multiply(const Product& product, Lookahead& lookahead) {
  if (product.a.count == 0) return;
  if (product.a.depth == 0 && !product.accumulate) {
    for (int64_t row = 0; row < product.a.count; ++row) {
      std::fill_n(product.c + row * product.c_pitch, round_up(product.b.count, kLanes), 0.f);
    }
  }
  with_arithmetic(product.a.format.arithmetic, [&](auto arithmetic) {
    product.a.by_rows ? multiply_slices<arithmetic(), true>(product, lookahead)
                      : multiply_slices<arithmetic(), false>(product, lookahead);
  });
}

}  // namespace pykernels::cpu
