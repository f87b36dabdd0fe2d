#include "cpu/conv_dots.h"

#include "cpu/conv_problem.h"
#include "cpu/epilogue.h"
#include "cpu/lanes.h"

namespace pykernels::cpu {
namespace {

constexpr int64_t kMostPixels = 2, kAheadBytes = 4 << 10;
constexpr int kChains = 4;  // of sums, to hide their latency

// Its lanes add up to the product.
template <class T>
PYKERNELS_INLINE Vec dot(const T* row, const float* pixel, int64_t count) {
  Vec sums[kChains] = {};
  int64_t i = 0;
  for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
    unroll<kChains>([&](int j) PYKERNELS_LAMBDA {
      prefetch(reinterpret_cast<const char*>(row + i + j * kLanes) + kAheadBytes);
      sums[j] += load(row + i + j * kLanes) * load(pixel + i + j * kLanes);
    });
  }
  for_each_vector(count - i, [&](int64_t j, auto lanes) PYKERNELS_LAMBDA {
    sums[0] += load(row + i + j, lanes) * load(pixel + i + j, lanes);
  });
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

}  // namespace

bool suits_dots(const ConvTask& task) {
  const WindowShape& shape = task.shape;
  return shape.out_pixels() <= kMostPixels && ConvProblem(shape, {}, false).is_pointwise() &&
         shape.groups == 1 && task.weights.in_stride == 1 && !task.packed && !task.moments;
}

void run_dots(const ConvTask& task, Context& context) {
  const WindowShape& shape = task.shape;
  const int64_t count = shape.out_pixels(), channels = shape.in_channels;
  float* const input = context.allocate<float>(count * channels + kLanes);
  Operand(shape.dtype, task.input, task.relu).read({0, 1, count}, {0, channels}, input);

  const ActivationEpilogue epilogue(task);
  const Range vectors{0, ceil_div(shape.out_channels, kLanes)};
  const int64_t jobs =
      std::min(vectors.end, streaming_jobs(context, channels * shape.out_channels));
  with_type(task.weights.dtype, [&]<class T>(T) {
    run_jobs(context, jobs, [&](int64_t job, int) {
      const Range own = vectors.part(job, jobs);
      for (int64_t vector = own.begin; vector < own.end; ++vector) {
        const Range columns = Range{0, shape.out_channels}.block(vector, kLanes);
        const int64_t pixels[kMostPixels] = {0, 1};
        Vec results[kMostPixels];
        for (int64_t pixel = 0; pixel < count; ++pixel) {
          Vec sums[kLanes] = {};
          for (int64_t column = columns.begin; column < columns.end; ++column) {
            const T* row =
                static_cast<const T*>(task.weights.data) + column * task.weights.out_stride;
            sums[column - columns.begin] = dot(row, input + pixel * channels, channels);
          }
          results[pixel] = sum_each(sums);
        }
        epilogue.store({reinterpret_cast<const float*>(results), kLanes, pixels, count, columns},
                       {});
      }
    });
  });
}

}  // namespace pykernels::cpu
