// A convolution as the drivers see it. The data gradient is a forward pass over the gradient with
// a transposed filter, in one phase for each remainder by the stride.
#pragma once

#include <numeric>

#include "cpu/patch.h"
#include "cpu/weights.h"

namespace pykernels::cpu {

inline Phase dilated_backward_phase(const Axis& axis, int64_t first) {
  if (axis.dilation == 1) return backward_phase(axis, first);
  // Only every step-th tap meets this phase, if any does.
  const int64_t common = std::gcd(axis.stride, axis.dilation), step = axis.stride / common;
  const auto distance = [&](int64_t tap) { return first + axis.padding - tap * axis.dilation; };
  int64_t last = axis.taps - 1;
  while (last >= 0 && distance(last) % axis.stride) --last;
  return {{axis.output, ceil_div(axis.input - first, axis.stride), last < 0 ? 0 : last / step + 1,
           1, -distance(last) / axis.stride, axis.dilation / common},
          first,
          axis.stride,
          last,
          -step};
}

struct ConvPhase {
  Grid grid;
  Filter filter;
  Phase height, width;
  int64_t stored_height, stored_width;

  // Where an output of the grid is stored.
  int64_t pixel(int64_t image, int64_t row, int64_t column) const {
    return (image * stored_height + height.first + row * height.step) * stored_width + width.first +
           column * width.step;
  }
};

struct ConvProblem {
  WindowShape shape;
  Weights weights;
  bool transposed;
  bool packed = false;  // the filter comes packed for each of algorithms_for()

  ConvProblem(const WindowShape& window, const Weights& weights, bool transposed)
      : shape(window), weights(weights), transposed(transposed) {
    // A pointwise convolution does not care where rows end, so all pixels become one row.
    if (is_pointwise()) {
      shape.width.input = shape.width.output = window.in_pixels();
      shape.batch = shape.height.input = shape.height.output = 1;
    }
  }

  int64_t channels() const { return transposed ? shape.out_channels : shape.in_channels; }
  int64_t columns() const { return transposed ? shape.in_channels : shape.out_channels; }
  int64_t group_channels() const { return channels() / shape.groups; }
  int64_t group_columns() const { return columns() / shape.groups; }
  int64_t pixels() const { return transposed ? shape.in_pixels() : shape.out_pixels(); }
  int64_t phases() const { return phases_of(shape.height) * phases_of(shape.width); }

  bool is_dense() const {
    return shape.groups == 1 && shape.height.dilation == 1 && shape.width.dilation == 1;
  }

  bool is_pointwise() const {
    const auto is_so = [](const Axis& a) { return a.taps == 1 && a.stride == 1 && !a.padding; };
    return is_so(shape.height) && is_so(shape.width);
  }

  bool is_square(int64_t taps, int64_t stride) const {
    const auto is_so = [=](const Axis& axis) { return axis.taps == taps && axis.stride == stride; };
    return is_so(shape.height) && is_so(shape.width);
  }

  // The taps of all phases together.
  Filter filter() const {
    const auto whole = [&](Axis axis) {
      axis.stride = 1;
      return phase_of(axis, 0);
    };
    return Filter::of(weights, whole(shape.height), whole(shape.width), transposed);
  }

  ConvPhase phase(int64_t index) const {
    const int64_t across = phases_of(shape.width);
    const Phase height = phase_of(shape.height, index / across);
    const Phase width = phase_of(shape.width, index % across);
    return {{shape.batch, height.axis, width.axis},
            Filter::of(weights, height, width, transposed),
            height,
            width,
            transposed ? shape.height.input : shape.height.output,
            transposed ? shape.width.input : shape.width.output};
  }

 private:
  int64_t phases_of(const Axis& axis) const {
    return transposed ? std::min(axis.stride, axis.input) : 1;
  }
  Phase phase_of(const Axis& axis, int64_t first) const {
    return transposed ? dilated_backward_phase(axis, first) : forward_phase(axis);
  }
};

}  // namespace pykernels::cpu
