#include "cpu/space_to_depth.h"

#include <array>

namespace pykernels::cpu {
namespace {

bool suits(const WindowShape& shape) {
  const Axis &height = shape.height, &width = shape.width;
  return height.stride == 2 && width.stride == 2 && height.taps == width.taps && height.taps >= 5 &&
         height.taps <= 8 && shape.in_channels >= 2 && shape.in_channels <= 11 &&
         shape.out_channels >= 16 && shape.groups == 1 && height.dilation == 1 &&
         width.dilation == 1;
}

// The padding becomes part of the input.
Axis halved(const Axis& axis) {
  const int64_t taps = ceil_div(axis.taps, 2);
  return {axis.output + taps - 1, axis.output, taps, 1, 0};
}

// The padded positions that the windows meet.
int64_t reach(const Axis& axis) { return 2 * (axis.output - 1) + axis.taps; }

}  // namespace

SpaceToDepth::SpaceToDepth(const WindowShape& shape)
    : original_(shape), shape_(shape), applies_(suits(shape)) {
  if (!applies_) return;
  shape_ = {DType::kFloat32,    shape.batch,          4 * shape.in_channels,
            shape.out_channels, halved(shape.height), halved(shape.width)};
}

// An odd filter has gained a tap of zero. Where nothing else reads, the pixel before repeats, so
// that neither a NaN nor a step down to zero gets into the transforms.
void SpaceToDepth::read_row(const Operand& input, int64_t image, int64_t row, float* out) const {
  const Axis &height = original_.height, &width = original_.width;
  const int64_t channels = original_.in_channels, met = reach(width);
  const int64_t y = std::min(row, reach(height) - 1) - height.padding;
  const int64_t left = std::min(width.padding, met);
  const int64_t count = y >= 0 && y < height.input ? std::min(width.input, met - left) : 0;
  std::fill_n(out, left * channels, 0.f);
  if (count > 0) {
    input.read({(image * height.input + y) * width.input, 1, count}, {0, channels},
               out + left * channels);
  }
  std::fill(out + (left + count) * channels, out + met * channels, 0.f);
  std::copy_n(out + (met - 1) * channels, channels, out + met * channels);
}

Operand SpaceToDepth::input(const Operand& input, Context& context) const {
  if (!applies_) return input;
  const int64_t height = shape_.height.input, width = shape_.width.input;
  const int64_t channels = shape_.in_channels, pair = channels / 2, rows = shape_.batch * height;
  float* const data = common_scratch(context, Common::kInput, rows * width * channels);
  const int64_t jobs = streaming_jobs(context, rows * width * channels);
  const PerWorker scratch(context, jobs, [&](Arena& arena) {
    return std::array{arena.take<float>((width + 1) * pair), arena.take<float>((width + 1) * pair),
                      arena.take<float>(width * channels)};
  });
  run_jobs(context, jobs, [&](int64_t job, int worker) {
    const auto [upper, lower, both] = scratch[worker];
    const Range own = Range{0, rows}.part(job, jobs);
    for (int64_t row = own.begin; row < own.end; ++row) {
      read_row(input, row / height, row % height * 2, upper);
      read_row(input, row / height, row % height * 2 + 1, lower);
      // Whole vectors spill into what follows them, which in `data` may be another thread's.
      for (int64_t x = 0, end = width, size = pair; x < end; ++x) {
        float* out = both + 2 * x * size;
        for (int64_t i = 0; i < size; i += kLanes) store(out + i, load(upper + x * size + i));
        for (int64_t i = 0; i < size; i += kLanes)
          store(out + size + i, load(lower + x * size + i));
      }
      std::copy_n(both, width * channels, data + row * width * channels);
    }
  });
  return Operand(DType::kFloat32, {{data, channels}}, false);
}

// Calls body(own, original, lanes) with the addresses of one weight of a vector of filters.
template <class Body>
void SpaceToDepth::for_each_tap(const Weights& own, const Weights& original, Body body) const {
  const int64_t taps = original_.height.taps, channels = original_.in_channels;
  with_type(original.dtype, [&]<class T>(T) {
    for (int64_t y = 0; y < taps; ++y) {
      for (int64_t x = 0; x < taps; ++x) {
        for (int64_t c = 0; c < channels; ++c) {
          float* first = static_cast<float*>(own.data) + y / 2 * own.row_stride +
                         x / 2 * own.column_stride +
                         ((y % 2 * 2 + x % 2) * channels + c) * own.in_stride;
          T* second = static_cast<T*>(original.data) + y * original.row_stride +
                      x * original.column_stride + c * original.in_stride;
          for_each_vector(shape_.out_channels, [&](int64_t k, auto lanes) PYKERNELS_LAMBDA {
            body(first + k, second + k * original.out_stride, lanes);
          });
        }
      }
    }
  });
}

Weights SpaceToDepth::room_for(const Weights& destination, Context& context) const {
  if (!applies_) return destination;
  const int64_t filters = shape_.out_channels, tap = shape_.in_channels * filters;
  float* data = context.allocate<float>(shape_.taps() * tap);
  std::fill_n(data, shape_.taps() * tap, 0.f);
  return {data, DType::kFloat32, 1, filters, shape_.width.taps * tap, tap};
}

Weights SpaceToDepth::weights(const Weights& weights, Context& context) const {
  if (!applies_) return weights;
  const Weights result = room_for(weights, context);
  for_each_tap(result, weights, [&](float* own, const auto* original, auto lanes) PYKERNELS_LAMBDA {
    store(own, gather(original, weights.out_stride, lanes), lanes);
  });
  return result;
}

void SpaceToDepth::deliver(const Weights& computed, const Weights& destination) const {
  if (!applies_) return;
  for_each_tap(computed, destination, [&](float* own, auto* original, auto lanes) PYKERNELS_LAMBDA {
    scatter(original, destination.out_stride, load(own, lanes), lanes);
  });
}

}  // namespace pykernels::cpu
