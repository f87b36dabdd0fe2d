// Moving lanes within and between vectors.
#pragma once

#include <bit>

#include "cpu/vector.h"

namespace pykernels::cpu {

// Lane i is lane Pick(i) of a and b together.
template <auto Pick>
PYKERNELS_INLINE Vec shuffle(Vec a, Vec b) {
  return [&]<int... i>(std::integer_sequence<int, i...>) PYKERNELS_LAMBDA {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick(i)...);
#else
    return __builtin_shuffle(a, b, Ints{Pick(i)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

PYKERNELS_INLINE Vec permute(Vec v, Ints lanes) {
#ifdef __clang__
  return vector_of<Vec>([&](int i) { return v[lanes[i]]; });
#else
  return __builtin_shuffle(v, lanes);
#endif
}

// Lane i is lane i + kCount.
template <int kCount>
PYKERNELS_INLINE Vec rotate(Vec v) {
  return shuffle<[](int i) { return (i + kCount) % kLanes; }>(v, v);
}

// A perfect shuffle of the elements of kCount vectors, or its inverse, log2(kCount) times.
template <bool kZips, int kCount>
PYKERNELS_INLINE void shuffle_all(Vec (&v)[kCount]) {
  constexpr int kHalf = kCount / 2;
  unroll<std::bit_width(unsigned{kHalf})>([&](int) PYKERNELS_LAMBDA {
    Vec out[kCount];
    unroll<kHalf>([&](int i) PYKERNELS_LAMBDA {
      if constexpr (kZips) {
        out[2 * i] = shuffle<[](int k) { return k / 2 + k % 2 * kLanes; }>(v[i], v[i + kHalf]);
        out[2 * i + 1] =
            shuffle<[](int k) { return (kLanes + k) / 2 + k % 2 * kLanes; }>(v[i], v[i + kHalf]);
      } else {
        out[i] = shuffle<[](int k) { return 2 * k; }>(v[2 * i], v[2 * i + 1]);
        out[i + kHalf] = shuffle<[](int k) { return 2 * k + 1; }>(v[2 * i], v[2 * i + 1]);
      }
    });
    unroll<kCount>([&](int i) PYKERNELS_LAMBDA { v[i] = out[i]; });
  });
}

// One round of a transposition: swaps the off-diagonal blocks of kBlock x kBlock lanes.
template <int kBlock>
PYKERNELS_INLINE void swap_blocks(Vec& a, Vec& b) {
  const Vec low = shuffle<[](int i) { return i & kBlock ? kLanes + i - kBlock : i; }>(a, b);
  b = shuffle<[](int i) { return i & kBlock ? kLanes + i : i + kBlock; }>(a, b);
  a = low;
}

// Lane i is the sum of all lanes of rows[i]. The rows are spoiled.
template <int kBlock = kLanes / 2>
PYKERNELS_INLINE Vec sum_each(Vec* rows) {
  unroll<kBlock>([&](int i) PYKERNELS_LAMBDA {
    swap_blocks<kBlock>(rows[i], rows[i + kBlock]);
    rows[i] += rows[i + kBlock];
  });
  if constexpr (kBlock > 1) return sum_each<kBlock / 2>(rows);
  return rows[0];
}

template <int kBlock = kLanes / 2>
PYKERNELS_INLINE void transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & kBlock) continue;
    swap_blocks<kBlock>(rows[i], rows[i | kBlock]);
  }
  if constexpr (kBlock > 1) transpose<kBlock / 2>(rows);
}

}  // namespace pykernels::cpu
