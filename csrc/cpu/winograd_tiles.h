// Cuts images into Winograd's tiles, and takes them to its points.
#pragma once

#include <span>

#include "cpu/conv_problem.h"
#include "cpu/winograd_scheme.h"

namespace pykernels::cpu {

// Whole tiles come first, and then those that are one output short: 14 is 4 + 4 + 3 + 3.
//
// With dilation, a tile's outputs are that far apart, and their Range gives only the first and the
// count. The lattices take turns, and each has as many tiles.
struct TileAxis {
  const Scheme& scheme;
  Axis axis;                 // from what is read to the scheme's outputs
  int64_t stored, lead;      // pixels of the result, and of the first output that lie before those
  int64_t lattices, length;  // in outputs, of the longest
  int64_t count, whole;      // of all lattices, and of one

  TileAxis(const Scheme& scheme, const Axis& forward, bool transposed)
      : scheme(scheme),
        axis(transposed ? dilated_backward_phase(forward, 0).axis : forward),
        stored(transposed ? forward.input : forward.output),
        lead(scheme.spread == 2 && forward.padding % 2 == 0) {
    if (scheme.spread == 2) {
      axis = {forward.output, ceil_div(stored + lead, 2), 2, 1, 1 - (forward.padding + 1) / 2};
    }
    lattices = std::min(axis.dilation, axis.output);
    length = ceil_div(axis.output, axis.dilation);
    count = ceil_div(length, scheme.size);
    whole = std::max<int64_t>(length - (scheme.size - 1) * count, 0);
    count *= lattices;
  }

  Range outputs_of(int64_t tile) const {
    if (axis.dilation == 1) return outputs({tile, tile + 1});
    const int64_t lattice = tile % lattices, index = tile / lattices;
    const int64_t own = ceil_div(axis.output - lattice, axis.dilation);
    const int64_t start = lattice + first(index, own) * axis.dilation;
    return {start, start + first(index + 1, own) - first(index, own)};
  }

  // With dilation, about the outputs that these tiles lie among.
  Range outputs(Range tiles) const {
    if (axis.dilation == 1) return {first(tiles.begin, length), first(tiles.end, length)};
    return {first(tiles.begin / lattices, length) * axis.dilation,
            std::min(first(ceil_div(tiles.end, lattices), length) * axis.dilation, axis.output)};
  }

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
    return count * scheme.side_terms() - (count - whole * lattices) * scheme.optional_terms();
  }

 private:
  // Within a lattice of `own` outputs.
  int64_t first(int64_t tile, int64_t own) const {
    const int64_t own_whole = std::max<int64_t>(whole - (length - own), 0);
    return std::min((scheme.size - 1) * tile + std::min(tile, own_whole), own);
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
      const Range ys = height.pixels(height.outputs_of(row));
      const Range xs = width.pixels(width.outputs(columns));
      for (int64_t i = 0; i < ys.size(); ++i) {
        body({pixel(image, ys.begin + i * height.axis.dilation, xs.begin), 1, xs.size()});
      }
    });
  }

  template <class Body>
  void for_each_input_run(Range block, Body body) const {
    const auto inputs = [](const Axis& axis, Range outputs, bool follows) {
      const int64_t shared = (axis.taps - axis.stride) * axis.dilation;
      return Range{outputs.begin * axis.stride + follows * shared - axis.padding,
                   std::min(outputs.end * axis.stride + shared - axis.padding, axis.input)};
    };
    for_each_run(block, [&](int64_t image, int64_t row, Range columns) {
      const int64_t step = height.axis.dilation;
      const Range own = height.outputs_of(row);
      const Range ys =
          inputs(height.axis, {own.begin, own.begin + own.size() * step}, row >= height.lattices);
      Range xs = inputs(width.axis, width.outputs(columns), false);
      xs.begin = std::max<int64_t>(xs.begin, 0);
      for (int64_t y = ys.begin; y < ys.end; y += step) {
        if (y >= 0)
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
