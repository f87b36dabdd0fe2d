#include "cpu/depthwise_plan.h"

namespace pykernels::cpu {
namespace {

constexpr int64_t kSmallPatchBytes = 8 << 10, kMostGroup = 8;

// Calls body(phase) for the written positions that share their taps. A phase's `first` and its
// padding count from the first of `positions`.
template <class Body>
void for_each_phase(const Reach& reach, Range positions, Body body) {
  Axis axis = reach.axis;
  if (!reach.backward) {
    axis.output = positions.size(), axis.padding -= positions.begin * axis.stride;
    return body(forward_phase(axis));
  }
  axis.input = positions.size(), axis.padding += positions.begin;
  for (int64_t first = 0; first < std::min(axis.stride, axis.input); ++first)
    body(backward_phase(axis, first));
}

}  // namespace

Range Reach::under(Range positions) const {
  const int64_t taps = axis.taps, stride = axis.stride, padding = axis.padding;
  const int64_t first = positions.begin, last = positions.end - 1;
  if (!backward) return {first * stride - padding, last * stride - padding + taps};
  // A division that rounds up, of a number that may be negative.
  const int64_t begin = ceil_div(first + padding + 1 + taps * (stride - 1), stride) - taps;
  return {begin, (last + padding) / stride + 1};
}

int64_t Reach::most_under(int64_t positions) const {
  return backward ? ceil_div(positions + axis.taps - 1, axis.stride)
                  : (positions - 1) * axis.stride + axis.taps;
}

DepthwisePlan::DepthwisePlan(const WindowShape& shape, bool backward, Machine machine, int64_t jobs)
    : down{shape.height, backward},
      across{shape.width, backward},
      batch(shape.batch),
      channels(shape.in_channels),
      vectors(ceil_div(channels, kLanes)),
      taps(shape.taps()) {
  // Hardware follows a few short pixels. And the forward pass finds a small input still in cache.
  const int64_t pixel_bytes = channels * size_of(shape.dtype);
  const int64_t bytes = (shape.in_pixels() + shape.out_pixels()) * pixel_bytes;
  prefetches =
      backward || (pixel_bytes > 2 * kLine && bytes > 4 * machine.threads * machine.l2_bytes);

  // Memory is fastest for a few pixels with many channels. With few, larger tiles cost less each.
  const int64_t scale = std::clamp<int64_t>(8 * kLine / pixel_bytes, prefetches ? 1 : 2, 4);
  const int64_t patch_bytes = scale * kSmallPatchBytes;
  const int64_t width = across.written(), height = down.written();
  column_blocks = ceil_div(width, kSweepPixels * (backward ? shape.width.stride : 1));
  column_tiles = ceil_div(column_blocks, scale);
  const int64_t columns =
      std::min(width, ceil_div(width * ceil_div(column_blocks, column_tiles), column_blocks));

  // A group is whole cache lines of a pixel.
  const int64_t line = std::max<int64_t>(kLine / (kLanes * size_of(shape.dtype)), 1);
  const int64_t least_group = std::min(line, vectors);
  const auto patch_of = [&](int64_t rows) {
    return std::min(down.most_under(rows), down.read()) * across.most_under(columns);
  };
  const auto bytes_of = [&](int64_t rows) {
    return std::max(patch_of(rows), rows * columns) * int64_t{sizeof(Vec)};
  };
  // Rows that two tiles share are read twice, which costs more than outgrowing L1 if they are many.
  int64_t rows = std::min(height, 2 * std::max<int64_t>(shape.height.taps - 1, 1));
  while (rows < height && bytes_of(rows + 1) * least_group <= patch_bytes) ++rows;
  row_tiles = ceil_div(height, rows);
  rows = ceil_div(height, row_tiles);
  tile_pixels = rows * columns;
  patch_pixels = patch_of(rows);
  most_sweeps = std::min(shape.height.stride, rows) *
                std::min(shape.width.stride, std::max(columns, shape.width.taps)) *
                ceil_div(shape.width.taps, kSweepTaps);
  const int64_t lines_that_fit = std::min(patch_bytes / bytes_of(rows), kMostGroup) / line;
  group = std::min(std::max<int64_t>(lines_that_fit, 1) * line, vectors);

  // A backward pass touches two tensors on each side.
  const int64_t group_bytes =
      (patch_pixels + tile_pixels) * (1 + backward) * group * kLanes * size_of(shape.dtype);
  block = std::max<int64_t>(machine.l2_bytes / 4 / group_bytes, 1) * group;

  // Each split packs its part of the filter, and parts take each other's cache lines where they
  // meet.
  int64_t least = INT64_MAX;
  for (int64_t count = 1; count <= std::min(jobs, groups()); ++count) {
    const int64_t rest = std::min(jobs / count, tiles());
    const int64_t cost = (ceil_div(groups(), count) * group + 2 * (count > 1)) *
                         (ceil_div(tiles(), rest) * tile_pixels + taps);
    if (cost < least) least = cost, parts = count, splits = rest;
  }
}

Area DepthwisePlan::tile(int64_t index) const {
  const Range blocks = Range{0, column_blocks}.part(index % column_tiles, column_tiles);
  const auto column = [&](int64_t block) { return across.written() * block / column_blocks; };
  index /= column_tiles;
  return {index / row_tiles,
          Range{0, down.written()}.part(index % row_tiles, row_tiles),
          {column(blocks.begin), column(blocks.end)}};
}

int64_t DepthwisePlan::list_sweeps(const Area& tile, Sweep* sweeps) const {
  const Range rows = down.inside(down.under(tile.rows)), columns = across.under(tile.columns);
  const int64_t tile_row = tile.columns.size() * group, patch_row = columns.size() * group;
  const int64_t filter_row = across.axis.taps * group;
  Sweep* next = sweeps;
  for_each_phase(down, tile.rows, [&](Phase y) {
    const Range present{rows.begin + y.axis.padding, rows.end + y.axis.padding};
    for_each_phase(across, tile.columns, [&](Phase x) {
      // Taps that lie a stride apart slide over the same values. Without any, a sweep gives zeros.
      const int64_t own = std::max<int64_t>(x.axis.taps, 1), step = x.axis.stride;
      for (int64_t lowest = 0; lowest < std::min(step, own); ++lowest) {
        for (int64_t tap = lowest; tap < own; tap += kSweepTaps * step) {
          *next++ = {
              .rows = y.axis.output,
              .columns = x.axis.output,
              .tap_rows = x.axis.taps ? y.axis.taps : 0,
              .taps = std::min<int64_t>(ceil_div(own - tap, step), kSweepTaps),
              .row_step = y.axis.stride,
              .present = present,
              .tile = {y.first * tile_row + x.first * group, y.step * tile_row, x.step * group},
              .patch = {(tap - x.axis.padding - columns.begin) * group - present.begin * patch_row,
                        patch_row, step * group},
              .filter = {y.first_tap * filter_row + (x.first_tap + tap * x.tap_step) * group,
                         y.tap_step * filter_row, x.tap_step * step * group},
              .adds = tap > 0};
        }
      }
    });
  });
  return next - sweeps;
}

}  // namespace pykernels::cpu
