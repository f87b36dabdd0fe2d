// Prepares packed fp32 values for paired arithmetic: scales each row or column to a norm of about 1
// and fills the unit's header.
#include <bit>
#include <cmath>

#include "cpu/factor.h"
#include "cpu/lanes.h"

namespace pykernels::cpu {
namespace {

// Fills a header, and gives what to multiply the values by.
PYKERNELS_INLINE Vec write_header(float* unit, Vec squares, Vec pairs, Ints is_zero, float least) {
  const Ints is_usual = (squares > 0x1p-80f) & (squares < 0x1p80f);
  const Words half_exponent = (Words)squares >> 24;
  // A column's own terms round alike in every row, and a sum over a batch would pile that up. So
  // half of the rows and columns are negated, in a pattern that has no period in a unit.
  const Words sign = vector_of<Words>([](unsigned lane) { return std::popcount(lane) % 2u << 31; });
  const Vec one = broadcast(1), scale = is_usual ? (Vec)((190 - half_exponent) << 23 | sign) : one;
  const Vec unscale = (Vec)((half_exponent + 64) << 23 | sign);
  store(unit + kUnscale, is_usual ? unscale : is_zero ? Vec{} : one);
  store(unit + kBias, -pairs * scale * scale);
  store(unit + kLeast, is_usual ? broadcast(least) : is_zero ? Vec{} : broadcast(NAN));
  return scale;
}

// A sum of squares is also zero when they underflow.
__attribute__((noinline)) Ints zero_rows(const float* values, const float* end) {
  Ints is_zero{};
  for (int i = 0; i < kTileRows; ++i) {
    Ints any{};
    for (const float* at = values; at < end; at += kTileRows * kLanes)
      any |= (Ints)load(at + i * kLanes);
    is_zero[i] = any_lane(any << 1 != 0) ? 0 : -1;
  }
  return is_zero;
}

PYKERNELS_INLINE Vec measure_rows(float* unit, uint64_t depth, float least) {
  const float* at = unit + kHeader;
  Vec sums[2 * kTileRows];  // of squares, and of neighbours' products
  unroll<2 * kTileRows>([&](int i) PYKERNELS_LAMBDA { sums[i] = Vec{}; });
  const auto add = [&](bool is_paired) PYKERNELS_LAMBDA {
    unroll<kTileRows>([&](int i) PYKERNELS_LAMBDA {
      const Vec v = load(at + i * kLanes);
      sums[i] += v * v;
      if (is_paired) sums[kTileRows + i] += v * rotate<1>(v);
    });
    at += kTileRows * kLanes;
  };
  for (uint64_t k = kLanes; k <= depth; k += kLanes) add(true);
  if (depth % kLanes) add(false);
  const Vec signs = vector_of<Vec>([](int lane) {
    return lane % 3 || lane / 3 >= kTriples ? 0.f : pair_is_negated(lane / 3) ? -1.f : 1.f;
  });
  unroll<kTileRows>([&](int i) PYKERNELS_LAMBDA { sums[kTileRows + i] *= signs; });
  const Vec totals = sum_each(sums), pairs = rotate<kTileRows>(totals);
  // A row has a whole panel of results to choose from, so more is asked of it than of a column.
  if (any_lane((totals == 0) & first_lanes(kTileRows))) [[unlikely]] {
    return write_header(unit, totals, pairs, zero_rows(unit + kHeader, at), 3 * least);
  }
  return write_header(unit, totals, pairs, Ints{}, 3 * least);
}

PYKERNELS_INLINE Vec measure_columns(float* unit, uint64_t depth, float least) {
  const float *at = unit + kHeader, *const end = at + depth * kLanes;
  Vec squares[8] = {}, pairs[kTriples] = {};  // several, to hide the latency of their sums
  Ints any{};
  const auto add = [&](int i) PYKERNELS_LAMBDA {
    const Vec v = load(at + i * kLanes);
    squares[i % 8] += v * v;
    any |= (Ints)v;
    return v;
  };
  for (uint64_t k = kLanes; k <= depth; k += kLanes, at += kLanes * kLanes) {
    unroll<kTriples>([&](int triple) PYKERNELS_LAMBDA {
      pairs[triple] += add(3 * triple) * add(3 * triple + 1);
      add(3 * triple + 2);
    });
    add(3 * kTriples);
  }
  for (; at < end; at += kLanes) add(0);
  Vec all_pairs{};
  unroll<kTriples>(
      [&](int t) PYKERNELS_LAMBDA { all_pairs += pair_is_negated(t) ? -pairs[t] : pairs[t]; });
  unroll<4>([&](int i) PYKERNELS_LAMBDA { squares[i] += squares[i + 4]; });
  return write_header(unit, (squares[0] + squares[1]) + (squares[2] + squares[3]), all_pairs,
                      any << 1 == 0, least);
}

}  // namespace

void Balancer::balance(float* unit, int64_t depth) {
  if constexpr (kLanes == 16) {
    Vec scales{};
    if (unit) {
      // Two random vectors of norm 1 have a product of about 1 / sqrt(depth).
      const float least = least_share_ / std::sqrt(float(depth));
      scales = by_rows_ ? measure_rows(unit, depth, least) : measure_columns(unit, depth, least);
    }
    // The last unit's scales have had time to arrive.
    float *at = waiting_, *const end = waiting_end_;
    Vec factors[kTileRows];
    unroll<kTileRows>([&](int i) PYKERNELS_LAMBDA {
      factors[i] = by_rows_ ? broadcast(scales_[i]) : load(scales_);
    });
    for (; end - at >= kTileRows * kLanes; at += kTileRows * kLanes) {
      unroll<kTileRows>([&](int i) PYKERNELS_LAMBDA {
        store(at + i * kLanes, load(at + i * kLanes) * factors[i]);
      });
    }
    for (; at < end; at += kLanes) store(at, load(at) * factors[0]);
    if (!unit) return;
    store(scales_, scales);
    waiting_ = unit + kHeader;
    waiting_end_ = waiting_ + (by_rows_ ? round_up(depth, kLanes) * kTileRows : depth * kLanes);
  }
}

void pack_in_place(const Factor& factor) {
#if defined(__AVX512F__)
  if (factor.format.arithmetic == Arithmetic::kFixed) round_to_integers(factor);
#endif
  if (factor.format.arithmetic != Arithmetic::kPaired) return;
  Balancer balancer(factor);
  for (int64_t slice = 0, left = factor.depth; left > 0; ++slice, left -= factor.slice_depth) {
    for (int64_t index = 0; index * factor.unit_size() < factor.count; ++index) {
      balancer.add(factor.unit(slice, index), std::min(left, factor.slice_depth));
    }
  }
}

}  // namespace pykernels::cpu
