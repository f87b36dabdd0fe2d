#include "cpu/depthwise_direct.h"

#include "cpu/stages.h"

namespace pykernels::cpu {
namespace {

template <class T, int kTaps, int kStride>
void run_rows(const ConvTask& given, Range rows, Range channels, const Vec* filter, int64_t group,
              const T* zeros) {
  constexpr int kPlaces = (kSweepPixels - 1) * kStride + kTaps;
  constexpr int kPerLine = kLine / sizeof(T);
  const ConvTask task = given;
  const Axis &height = task.shape.height, &width = task.shape.width;
  const int64_t stride = task.input.x.stride, pitch = width.input * stride;
  const T* input = static_cast<const T*>(task.input.x.data) + channels.begin;
  const Vec floor = broadcast(floor_of(task.out_relu));

  for (int64_t index = rows.begin; index < rows.end; ++index) {
    const int64_t top = index % height.output * kStride - height.padding;
    const Range taps{std::max<int64_t>(-top, 0), std::min<int64_t>(kTaps, height.input - top)};
    const T* first_row = input + (index / height.output * height.input + top) * pitch;

    for (int64_t column = 0; column < width.output; column += kSweepPixels) {
      const int count = std::min<int64_t>(kSweepPixels, width.output - column);
      const int64_t left = column * kStride - width.padding, pixel = index * width.output + column;
      const T* places[kTaps][kPlaces];
      for (int64_t r = taps.begin; r < taps.end; ++r) {
        for (int i = 0; i < kPlaces; ++i) {
          const bool is_inside = uint64_t(left + i) < uint64_t(width.input);
          places[r][i] = is_inside ? first_row + r * pitch + (left + i) * stride : zeros;
        }
      }

      for_each_masked_vector(channels.size(), [&](int64_t offset, auto lanes) PYKERNELS_LAMBDA {
        const unsigned vector = offset / kLanes, within = vector % unsigned(group);
        const Vec* weight =
            filter + (vector - within) * kTaps * kTaps + within + taps.begin * kTaps * group;
        Vec sums[kSweepPixels];
        unroll<kSweepPixels>([&](int i) PYKERNELS_LAMBDA { sums[i] = Vec{}; });
#pragma GCC unroll 1
        for (int64_t r = taps.begin; r < taps.end; ++r) {
          // Each row's next block, in address order.
          const T* ahead =
              first_row + r * pitch + (left + kPlaces) * stride + offset * kSweepPixels * kStride;
          Vec weights[kTaps];
          unroll<kTaps>(
              [&](int t) PYKERNELS_LAMBDA { weights[t] = *std::exchange(weight, weight + group); });
          unroll<kPlaces>([&](int place) PYKERNELS_LAMBDA {
            if (place * kPerLine < kSweepPixels * kStride * kLanes)
              __builtin_prefetch(ahead + place * kPerLine);
            const Vec value = in_register(load(places[r][place] + offset, lanes));
            unroll<kTaps>([&](int t) PYKERNELS_LAMBDA {
              const int from = place - t;
              if (from >= 0 && from % kStride == 0 && from / kStride < kSweepPixels)
                sums[from / kStride] += value * weights[t];
            });
          });
        }
        const int64_t channel = channels.begin + offset;
        const auto affine = Affine(ChannelLanes(channel, lanes), task.out_affine);
        unroll<kSweepPixels>([&](int i) PYKERNELS_LAMBDA {
          if (i >= count) return;
          const Spot<T, decltype(lanes), false, true> spot{opaque(pixel + i),
                                                           channel,
                                                           lanes,
                                                           i,
                                                           pixel + 2 * kSweepPixels,
                                                           offset * kSweepPixels + i * kLanes};
          Vec y = affine(sums[i]);
          if (task.residual) y += spot.load(task.residual);
          spot.store(task.out, at_least(floor, y));
        });
      });
    }
  }
}

}  // namespace

bool can_run_directly(const ConvTask& task, const Machine& machine) {
  const Axis &height = task.shape.height, &width = task.shape.width;
  if (task.moments || task.input.affine || task.relu) return false;
  if (height.taps != width.taps || height.stride != width.stride || width.stride > 2) return false;
  const int64_t row_bytes = width.input * task.shape.in_channels * size_of(task.shape.dtype);
  return (width.taps == 3 || width.taps == 5 || width.taps == 7) &&
         (width.taps + width.stride + 1) * row_bytes <= machine.l2_bytes;
}

void run_directly(const ConvTask& task, Range rows, Range channels, const Vec* filter,
                  int64_t group, Vec* zeros) {
  std::fill_n(zeros, ceil_div(channels.size(), kLanes), Vec{});
  with_type(task.shape.dtype, [&]<class T>(T) {
    constexpr decltype(&run_rows<T, 3, 1>) kRuns[3][2] = {{run_rows<T, 3, 1>, run_rows<T, 3, 2>},
                                                          {run_rows<T, 5, 1>, run_rows<T, 5, 2>},
                                                          {run_rows<T, 7, 1>, run_rows<T, 7, 2>}};
    kRuns[task.shape.width.taps / 2 - 1][task.shape.width.stride - 1](
        task, rows, channels, filter, group, reinterpret_cast<const T*>(zeros));
  });
}

}  // namespace pykernels::cpu
