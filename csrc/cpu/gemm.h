// The matrix product under every convolution: direct or Winograd, forward or backward.
//
// A register tile is kTileRows rows of A, read a broadcast scalar at a time, by a panel of B's
// columns, read as vectors. A slice of the panel stays in L1 while that slice of A passes by.
#pragma once

#include "cpu/factor.h"
#include "cpu/lookahead.h"

namespace pykernels::cpu {

constexpr int kTileVectors = kLanes == 16 ? 2 : kRegisters == 16 ? 3 : 4;
constexpr int kPanel = kTileVectors * kLanes;
constexpr int kTurnSteps = 16;  // along the depth, in one turn of the unrolled loop

struct Product {
  Factor a;  // by rows, or by columns for the product of its transpose
  Factor b;  // by columns, of the same depth and format
  float* c;  // written up to whole tiles of rows and whole vectors
  int64_t c_pitch;
  bool accumulate = false;
  // If B may have left the cache, what the next product will read first. Each panel then prefetches
  // the one after it.
  const float* next_b = nullptr;
  // Each addition rounds the whole sum so far. Where Winograd's transform will magnify that, fp32
  // sums of A by rows start again from zero after a few turns, which halves the error.
  bool in_short_runs = false;
};

// A row pitch that is whole vectors and does not send a column to a few cache sets.
constexpr int64_t padded_pitch(int64_t columns) {
  const int64_t pitch = round_up(columns, kLanes);
  return pitch % 128 == 0 ? pitch + 16 : pitch;
}

// No padded_pitch() of this many columns or fewer is larger.
constexpr int64_t widest_pitch(int64_t columns) { return round_up(columns, kLanes) + 16; }

// How often a product of this size turns to its Lookahead.
inline int64_t turns_of(Format format, int64_t rows, int64_t columns, int64_t depth) {
  return ceil_div(rows, kTileRows) * ceil_div(columns, kPanel) *
         std::max<int64_t>(depth / format.values_per_step() / kTurnSteps, 1);
}

// C = A B, or C += A B.
void multiply(const Product& product, Lookahead& lookahead);

}  // namespace pykernels::cpu
