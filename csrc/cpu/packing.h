// Fills factors from any source of vectors.
//
// A source is a matrix that is read from left to right. source(body) moves on by a vector and calls
// body(value), where value(i) is that vector of row i.
#pragma once

#include "cpu/factor.h"
#include "cpu/product_math.h"

namespace pykernels::cpu {

// source_of(rows) gives a source for these rows of the factor, of which there are kTileRows.
template <bool kBFloat16, class SourceOf>
PYKERNELS_INLINE void pack_rows(const Factor factor, SourceOf source_of) {
  const bool is_fixed = factor.format.arithmetic == Arithmetic::kFixed;
  Balancer balancer(factor);
  for (int64_t first = 0; first < factor.count; first += kTileRows) {
    int64_t rows[kTileRows];
    unroll<kTileRows>([&](int i)
                          PYKERNELS_LAMBDA { rows[i] = std::min(first + i, factor.count - 1); });
    auto source = source_of(rows);
    float* unit = factor.unit(0, first / kTileRows);
    for (int64_t left = factor.depth; left > 0;
         left -= factor.slice_depth, unit += factor.slice_pitch) {
      const int64_t depth = std::min(left, factor.slice_depth);
      for (int64_t index = 0; index * kLanes < depth; ++index) {
        float* out = unit + kHeader +
                     (kBFloat16 ? index / 2 * kTileRows * kLanes + index % 2 * kLanes / 2
                                : index * kTileRows * kLanes);
        source([out](auto value) PYKERNELS_LAMBDA {
          unroll<kTileRows>([&](int i) PYKERNELS_LAMBDA {
            if constexpr (kBFloat16) {
              store_raw(out + i * kLanes, as_bf16(value(i)));
            } else {
              store(out + i * kLanes, value(i));
            }
          });
        });
      }
      balancer.add(unit, depth);
    }
    // Two units at a time, while they are in cache.
    if (is_fixed && (first / kTileRows % 2 || first + kTileRows >= factor.count))
      pack_in_place(
          factor.part(Range{0, factor.count}.block(first / (2 * kTileRows), 2 * kTileRows)));
  }
}

// The source has a row for each position in the depth.
template <bool kBFloat16, class Source>
PYKERNELS_INLINE void pack_columns(const Factor factor, Source source) {
  Balancer balancer(factor);
  for (int64_t index = 0; index * kLanes < factor.count; ++index) {
    source([&](auto value) PYKERNELS_LAMBDA {
      float* unit = factor.unit(0, index);
      for (int64_t k = 0; k < factor.depth; unit += factor.slice_pitch) {
        const int64_t depth = std::min(factor.depth - k, factor.slice_depth), end = k + depth;
        float* out = unit + kHeader;
        if constexpr (kBFloat16) {
          for (; k + 1 < end; k += 2, out += kLanes)
            store(out, interleave_as_bf16(value(k), value(k + 1)));
          if (k < end) store(out, interleave_as_bf16(value(k++), Vec{}));
        } else {
#pragma GCC unroll 2
          for (; k < end; ++k, out += kLanes) store(out, value(k));
        }
        balancer.add(unit, depth);
      }
    });
  }
  if (factor.format.arithmetic == Arithmetic::kFixed) pack_in_place(factor);
}

// Calls body(constant), with whether the factor holds bf16.
template <class Body>
PYKERNELS_INLINE void with_width(const Factor& factor, Body body) {
  if constexpr (kLanes == 16) {
    if (factor.format.arithmetic == Arithmetic::kDot) return body(std::true_type{});
  }
  body(std::false_type{});
}

}  // namespace pykernels::cpu
