// Rounds packed fp32 values to int16, in a unit that each row or column has to itself. The unit is
// the smallest with which no sum of two values overflows 16 bits, and no product's result 32.
#include <array>
#include <cmath>

#include "cpu/factor.h"
#include "cpu/lanes.h"
#include "cpu/product_math.h"

#if defined(__AVX512F__)
namespace pykernels::cpu {
namespace {

constexpr float kLargestValue = 16382, kLargestNorm = 46000;

constexpr auto kPlus = [](Vec a, Vec b) PYKERNELS_LAMBDA { return a + b; };

// Fills a header but for its bias, and gives what to multiply the values by.
PYKERNELS_INLINE Vec write_header(float* out, Vec squares, Vec peak, float least) {
  const Ints is_usual = (squares > 0x1p-110f) & (squares < 0x1p110f);
  const Ints is_zero = (squares == 0) & (peak == 0);
  const Vec norm = square_root(squares);
  const Vec unit = larger_size(norm * (1 / kLargestNorm), peak * (1 / kLargestValue));
  const Vec scale = is_usual ? 1 / unit : Vec{};
  store(out + kUnscale, unit);
  store(out + kLeast, is_usual | is_zero ? least * (norm * scale) : broadcast(NAN));
  return scale;
}

// The low half of each lane is the nearest integer.
PYKERNELS_INLINE Vec nearest(Vec v, Vec scale) { return v * scale + 0x1.8p23f; }

// Lanes i and i + kTileRows are all lanes of rows[i] combined. The rows are spoiled.
template <int kBlock = kTileRows / 2, class Combine>
PYKERNELS_INLINE Vec combine_rows(Vec* rows, Combine combine) {
  for (int i = 0; i < kBlock; ++i) {
    swap_blocks<kBlock>(rows[i], rows[i + kBlock]);
    rows[i] = combine(rows[i], rows[i + kBlock]);
  }
  if constexpr (kBlock > 1) return combine_rows<kBlock / 2>(rows, combine);
  return combine(rows[0], rotate<kTileRows>(rows[0]));
}

struct ByRows {
  static PYKERNELS_INLINE Vec measure(const float* at, int64_t depth, float least, float* out) {
    Vec squares[kTileRows], peaks[kTileRows];
    unroll<kTileRows>([&](int i) PYKERNELS_LAMBDA { squares[i] = peaks[i] = Vec{}; });
    for (int64_t k = 0; k < depth; k += kLanes, at += kTileRows * kLanes) {
      unroll<kTileRows>([&](int i) PYKERNELS_LAMBDA {
        const Vec v = load(at + i * kLanes);
        squares[i] += v * v;
        peaks[i] = larger_size(peaks[i], v);
      });
    }
    // A row has a whole panel of results to choose from, so more is asked of it than of a column.
    return write_header(
        out, combine_rows(squares, kPlus),
        combine_rows(peaks, [](Vec a, Vec b) PYKERNELS_LAMBDA { return larger_size(a, b); }),
        2.5f * least);
  }

  static PYKERNELS_INLINE void convert(const float* at, int64_t depth, Vec scale, float* out) {
    Vec scales[kTileRows], pairs[kTileRows];
    unroll<kTileRows>([&](int i) PYKERNELS_LAMBDA {
      scales[i] = permute(scale, Ints{} + i);
      pairs[i] = Vec{};
    });
    float* to = out + kHeader;
    const auto turn = [&](bool has_second, bool is_paired) PYKERNELS_LAMBDA {
      unroll<kTileRows>([&](int i) PYKERNELS_LAMBDA {
        const Vec second =
            has_second ? nearest(load(at + (kTileRows + i) * kLanes), scales[i]) : Vec{};
        const Vec words = join_low_halves(nearest(load(at + i * kLanes), scales[i]), second);
        store(to + i * kLanes, words);
        if (is_paired) add_int16_products(pairs[i], words, rotate<1>(words));
      });
      at += 2 * kTileRows * kLanes, to += kTileRows * kLanes;
    };
    for (; depth >= 2 * kLanes - 1; depth -= 2 * kLanes) turn(true, true);
    if (depth > 0) turn(depth > kLanes, false);
    const Ints begins_pair =
        vector_of<Ints>([](int lane) { return lane % 3 || lane / 3 >= kTriples ? 0 : -1; });
    unroll<kTileRows>([&](int i)
                          PYKERNELS_LAMBDA { pairs[i] = (Vec)((Ints)pairs[i] & begins_pair); });
    const Vec total =
        combine_rows(pairs, [](Vec a, Vec b) PYKERNELS_LAMBDA { return add_int32(a, b); });
    store(out + kBias, (Vec)(-(Words)total));
  }
};

// For the values of one turn. It is spread evenly, and too small to move a zero.
constexpr auto kDither = [] {
  std::array<float, 2 * kLanes> noise;
  for (int i = 0; i < 2 * kLanes; ++i) noise[i] = (i * 13 % 32 - 15.5f) / 32;
  return noise;
}();

template <bool kDithers>
struct ByColumns {
  static PYKERNELS_INLINE Vec measure(const float* at, int64_t depth, float least, float* out) {
    Vec squares[8], peaks[8];  // several, to hide the latency of their sums
    unroll<8>([&](int i) PYKERNELS_LAMBDA { squares[i] = peaks[i] = Vec{}; });
    const auto add = [&](int i) PYKERNELS_LAMBDA {
      const Vec v = load(std::exchange(at, at + kLanes));
      squares[i] += v * v;
      peaks[i] = larger_size(peaks[i], v);
    };
    for (; depth >= 8; depth -= 8) unroll<8>(add);
    for (; depth > 0; --depth) add(0);
    unroll<7>([&](int i) PYKERNELS_LAMBDA {
      const int from = 7 - i;
      squares[(from - 1) / 2] += squares[from];
      peaks[(from - 1) / 2] = larger_size(peaks[(from - 1) / 2], peaks[from]);
    });
    return write_header(out, squares[0], peaks[0], least * (kDithers ? 1.4f : 1));
  }

  static PYKERNELS_INLINE void convert(const float* at, int64_t depth, Vec scale, float* out) {
    float* to = out + kHeader;
    const float* noise;
    const auto integers = [&](int i) PYKERNELS_LAMBDA {
      const Vec v = load(at + i * kLanes);
      return kDithers ? nearest(v * scale + noise[i], broadcast(1)) : nearest(v, scale);
    };
    const auto step = [&](bool has_second) PYKERNELS_LAMBDA {
      const Vec words = interleave_low_halves(integers(0), has_second ? integers(1) : Vec{});
      store(to, words);
      at += 2 * kLanes, to += kLanes, noise += 2, depth -= 2;
      return words;
    };
    Vec pairs{};
    while (depth >= 2 * kLanes - 1) {
      noise = kDither.data();
      unroll<kTriples>([&](int) PYKERNELS_LAMBDA {
        const Vec first = step(true), second = step(true);
        add_int16_products(pairs, first, second);
        step(true);
      });
      step(depth > 1);
    }
    noise = kDither.data();
    while (depth > 0) step(depth > 1);
    store(out + kBias, (Vec)(-(Words)pairs));
  }
};

// Each unit is converted while the next one's scales are on their way.
template <class Order>
void round_units(const Factor factor) {
  const Factor twin = factor.as_multiplied();
  const int64_t units = ceil_div(factor.count, factor.unit_size());
  for (int64_t slice = 0, left = factor.depth; left > 0; ++slice, left -= factor.slice_depth) {
    const int64_t depth = std::min(left, factor.slice_depth);
    Vec scale{};
    for (int64_t i = 0; i <= units; ++i) {
      const Vec next = i < units ? Order::measure(factor.unit(slice, i) + kHeader, depth,
                                                  factor.format.least, twin.unit(slice, i))
                                 : Vec{};
      if (i > 0)
        Order::convert(factor.unit(slice, i - 1) + kHeader, depth, scale, twin.unit(slice, i - 1));
      scale = next;
    }
  }
}

}  // namespace

void round_to_integers(const Factor& factor) {
  if (factor.by_rows) return round_units<ByRows>(factor);
  factor.format.dithers ? round_units<ByColumns<true>>(factor)
                        : round_units<ByColumns<false>>(factor);
}

}  // namespace pykernels::cpu
#endif
