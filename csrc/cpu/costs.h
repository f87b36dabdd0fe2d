// What the cost models of all convolutions share.
#pragma once

#include "cpu/parallel.h"
#include "cpu/vector.h"

namespace pykernels::cpu {

// What one vector of each step costs, in vector multiply-adds.
constexpr double kStageCost = 6, kReadFilterCost = 14, kReduceCost = 10;
constexpr double kMemoryCost = 16, kLastCacheCost = 5;  // of fetching it during a product
constexpr double kSlicingCost = 4;                      // of touching only a part of each pixel
constexpr double kPointCost = 9;                        // of a transform, for each point
constexpr double kHaloCost = 3;                         // more, if tiles overlap
constexpr double kWakingCost = 20000;                   // once, of using more than one thread

inline double vectors(int64_t count) { return ceil_div(count, kLanes); }

// The size of blocks that cut `total` evenly, in multiples of `unit` of about `limit` at most.
inline int64_t even_block(int64_t total, int64_t limit, int64_t unit) {
  const int64_t blocks = ceil_div(total, std::max(limit / unit, int64_t{1}) * unit);
  return std::min(round_up(ceil_div(total, blocks), unit), total);
}

// A split of a weight gradient adds its blocks up in fp32, and alike ones all round the same way.
// So a large batch gets a multiple of the splits that the threads need.
inline int64_t splits_for_short_sums(int64_t splits, int64_t blocks) {
  constexpr int64_t kMostBlocks = 256, kMostSplits = 256;
  return splits * ceil_div(std::min(ceil_div(blocks, kMostBlocks), kMostSplits), splits);
}

// Block sizes for a dimension: the largest allowed, then halves down to one unit.
template <class Body>
void for_each_halving(int64_t total, int64_t limit, int64_t unit, Body body) {
  for (int64_t size = even_block(total, limit, unit);; size = even_block(total, size / 2, unit)) {
    body(size);
    if (size <= unit) return;
  }
}

}  // namespace pykernels::cpu
