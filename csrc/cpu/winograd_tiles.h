// Cuts images into Winograd's tiles, and takes them to its points.
#pragma once

#include <span>

#include "cpu/conv_problem.h"
#include "cpu/winograd_scheme.h"

namespace pykernels::cpu {

// Whole tiles come first, and then those that are one output short: 14 is 4 + 4 + 3 + 3.
struct TileAxis {
  const Scheme& scheme;
  Axis axis;             // from what is read to the scheme's outputs
  int64_t stored, lead;  // pixels of the result, and of the first output that lie before those
  int64_t count, whole;

  TileAxis(const Scheme& scheme, const Axis& forward, bool transposed)
      : scheme(scheme),
        axis(transposed ? backward_phase(forward, 0).axis : forward),
        stored(transposed ? forward.input : forward.output),
        lead(scheme.spread == 2 && forward.padding % 2 == 0) {
    if (scheme.spread == 2) {
      axis = {forward.output, ceil_div(stored + lead, 2), 2, 1, 1 - (forward.padding + 1) / 2};
    }
    count = ceil_div(axis.output, scheme.size);
    whole = std::max<int64_t>(axis.output - (scheme.size - 1) * count, 0);
  }

  Range outputs(Range tiles) const { return {first(tiles.begin), first(tiles.end)}; }

  // The output at which a tile's transforms begin.
  int64_t origin(Range outputs) const {
    return scheme.spread == 2 ? outputs.end - scheme.size : outputs.begin;
  }

  Range pixels(Range outputs) const {
    return {std::max<int64_t>(scheme.spread * outputs.begin - lead, 0),
            std::min(scheme.spread * outputs.end - lead, stored)};
  }

  // How many of the transform's results come before the tile's first pixel.
  int64_t dropped(Range outputs) const {
    return pixels(outputs).begin + lead - scheme.spread * origin(outputs);
  }

  // Those that its tiles do not skip.
  int64_t terms() const {
    return count * scheme.side_terms() - (count - whole) * scheme.optional_terms();
  }

 private:
  int64_t first(int64_t tile) const {
    return std::min((scheme.size - 1) * tile + std::min(tile, whole), axis.output);
  }
};

// Tiles are numbered by image, row and column.
struct Tiles {
  const Scheme& scheme;
  int64_t batch;
  TileAxis height, width;

  Tiles(const ConvProblem& problem, const Scheme& scheme)
      : scheme(scheme),
        batch(problem.shape.batch),
        height(scheme, problem.shape.height, problem.transposed),
        width(scheme, problem.shape.width, problem.transposed) {}

  int64_t count() const { return batch * height.count * width.count; }
  int64_t pixel(int64_t image, int64_t y, int64_t x) const {
    return (image * height.stored + y) * width.stored + x;
  }

  // Calls body(image, row, columns), in tiles, for each row that a block meets.
  template <class Body>
  void for_each_run(Range block, Body body) const {
    const Grid grid{batch, {.output = height.count}, {.output = width.count}};
    grid.for_each_run(block, [&](const Run& run) {
      body(run.image, run.row, Range{run.column, run.column + run.length});
    });
  }

  // Both call body(PixelRun). Inputs are left out where the tiles above have read them.
  template <class Body>
  void for_each_output_run(Range block, Body body) const {
    for_each_run(block, [&](int64_t image, int64_t row, Range columns) {
      const Range ys = height.pixels(height.outputs({row, row + 1}));
      const Range xs = width.pixels(width.outputs(columns));
      for (int64_t y = ys.begin; y < ys.end; ++y) body({pixel(image, y, xs.begin), 1, xs.size()});
    });
  }

  template <class Body>
  void for_each_input_run(Range block, Body body) const {
    const auto inputs = [](const Axis& axis, Range outputs, bool follows) {
      const int64_t shared = axis.taps - axis.stride;
      return Range{
          std::max<int64_t>(outputs.begin * axis.stride + follows * shared - axis.padding, 0),
          std::min(outputs.end * axis.stride + shared - axis.padding, axis.input)};
    };
    for_each_run(block, [&](int64_t image, int64_t row, Range columns) {
      const Range ys = inputs(height.axis, height.outputs({row, row + 1}), row > 0);
      const Range xs = inputs(width.axis, width.outputs(columns), false);
      for (int64_t y = ys.begin; y < ys.end; ++y) {
        body({(image * height.axis.input + y) * width.axis.input + xs.begin, 1, xs.size()});
      }
    });
  }
};

// An odd number of cache lines, so that one tile's points fall into different cache sets.
inline int64_t point_spacing(int64_t size) { return round_up(size, 32) + 16; }

// Some consecutive tiles. Each has a slot, in such an order that those with any one term adjoin.
class TileBlock {
 public:
  struct Entry {
    int64_t image, slot;
    Range rows, columns;  // its outputs
  };

  // `storage` has room for an entry for each tile.
  TileBlock(const Tiles& tiles, Range block, Entry* storage);

  std::span<const Entry> entries() const { return entries_; }
  Range slots_with(const Scheme::Term& term) const;

  // These fill a factor of one slice for each point, up to pack_in_place(). Its rows, or for a
  // factor by columns its depth, are the slots. `out` is the first point's.
  void transform_input(const Operand& input, Range channels, Factor out, int64_t point_pitch) const;
  void transform_gradient(const Operand& gradient, Range channels, Factor out,
                          int64_t point_pitch) const;

 private:
  template <auto kTransform, bool kIsInput>
  void transform(const Operand& operand, Range channels, Factor out, int64_t point_pitch) const;

  const Tiles& tiles_;
  std::span<Entry> entries_;
  int64_t ends_[4] =
      {};  // of the slots of tiles that are whole in height only, both, width only, neither
};

}  // namespace pykernels::cpu
