// How a depthwise convolution is cut into tiles, jobs and sweeps.
#pragma once

#include "cpu/depthwise_sweep.h"
#include "cpu/machine.h"

namespace pykernels::cpu {

// One axis, from the tensor that is written to the one that is read.
struct Reach {
  Axis axis;
  bool backward;

  int64_t written() const { return backward ? axis.input : axis.output; }
  int64_t read() const { return backward ? axis.output : axis.input; }

  // What these written positions read, padding included.
  Range under(Range positions) const;
  int64_t most_under(int64_t positions) const;

  Range inside(Range positions) const {
    return {std::clamp<int64_t>(positions.begin, 0, read()),
            std::clamp<int64_t>(positions.end, 0, read())};
  }
};

// A rectangle of one image.
struct Area {
  int64_t image;
  Range rows, columns;

  int64_t pixels() const { return rows.size() * columns.size(); }
};

struct DepthwisePlan {
  Reach down, across;
  int64_t batch, channels, vectors, taps;
  int64_t row_tiles, column_tiles, column_blocks;
  int64_t tile_pixels, patch_pixels, most_sweeps;  // the largest
  int64_t group;                                   // vectors that are in L1 together
  int64_t block;                                   // vectors that are prefetched together
  int64_t splits, parts;                           // jobs are a split of tiles x a part of groups
  bool prefetches;

  DepthwisePlan(const WindowShape& shape, bool backward, Machine machine, int64_t jobs);

  int64_t tiles() const { return batch * row_tiles * column_tiles; }
  int64_t groups() const { return ceil_div(vectors, group); }
  Area tile(int64_t index) const;

  // Lists the sweeps that make a tile, and gives their number. The tile, the patch and the filter
  // are [row][column][group]. The patch has the columns of padding, but not the rows.
  int64_t list_sweeps(const Area& tile, Sweep* sweeps) const;
};

}  // namespace pykernels::cpu
