// The arithmetic of a depthwise convolution, on arrays that lie in L1.
#pragma once

#include "cpu/lookahead.h"

namespace pykernels::cpu {

constexpr int kSweepTaps = 7, kSweepPixels = 8;  // along a row, and together in registers

// Where vector v of element (row, column) is: at first + row * down + column * across + v.
struct Lattice {
  int64_t first, down, across;
};

// An unstrided convolution. Every stride and filter size, in either direction, is a few of these:
//   tile(i, j) = sum over (r, t) of patch(i * row_step + r, j + t) * filter(r, t)
struct Sweep {
  int64_t rows, columns, tap_rows, taps, row_step;
  Range present;  // the patch's other rows are zeros, and are not there
  Lattice tile, patch, filter;
  bool adds;  // to what an earlier sweep left in the tile

  // How often each vector takes a turn of a Lookahead.
  int64_t convolve_turns() const { return rows * ceil_div(columns, kSweepPixels); }
  int64_t correlate_turns() const { return rows * tap_rows; }
};

void convolve(const Sweep& sweep, int vectors, const Vec* patch, const Vec* filter, Vec* tile,
              Lookahead& lookahead);

// Adds the filter's gradient to `sums`, which are laid out as the filter is.
void correlate(const Sweep& sweep, int vectors, const Vec* patch, const Vec* tile, Vec* sums,
               Lookahead& lookahead);

}  // namespace pykernels::cpu
