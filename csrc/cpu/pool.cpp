// Max and average pools over normalised activations, channels-last. A thread owns whole rows of
// the tensor that it writes, so no two threads write one element.
#include "cpu/kernels.h"
#include "cpu/pass.h"
#include "cpu/stages.h"

namespace pykernels::cpu {
namespace {

constexpr int64_t kPrefetchBytes = 4096;

// The taps of one output's window that are not padding.
Range taps_inside(const Axis& axis, int64_t output) {
  const int64_t first = output * axis.stride - axis.padding;
  return {std::max<int64_t>(-first, 0), std::min(axis.taps, axis.input - first)};
}

// The outputs that have one of `taps` on one of `inputs`.
Range outputs_over(const Axis& axis, Range inputs, Range taps) {
  const auto first_from = [&](int64_t input, int64_t tap) {
    return std::min(ceil_div(std::max<int64_t>(input + axis.padding - tap, 0), axis.stride),
                    axis.output);
  };
  return {first_from(inputs.begin, taps.end - 1), first_from(inputs.end, taps.begin)};
}

enum Kind { kAverage, kMaximum, kWinner };

// kPixels neighbouring outputs, whose windows have the same taps inside the image.
template <class T, Kind kKind, int kPixels>
void pool_block(const PoolTask& given, int64_t image, int64_t row, int64_t column) {
  const PoolTask task = given;
  const int64_t channels = task.shape.in_channels;
  const Axis &height = task.shape.height, &width = task.shape.width;
  const Range rows = taps_inside(height, row), columns = taps_inside(width, column);
  const int64_t stride = task.input.x.stride, step = width.stride * stride;
  const int64_t top = image * height.input + row * height.stride - height.padding;
  const int64_t corner = (top * width.input + column * width.stride - width.padding) * stride;
  const int64_t pixel = (image * height.output + row) * width.output + column;
  const int64_t ahead = round_up(kPrefetchBytes / sizeof(T), kPixels * step);
  const Vec floor = broadcast(floor_of(task.relu));
  for_each_masked_vector(channels, [&](int64_t channel, auto lanes) PYKERNELS_LAMBDA {
    const auto affine = Affine(ChannelLanes(channel, lanes), task.input.affine);
    Vec results[kPixels];
    Ints winners[kPixels];
    unroll<kPixels>([&](int i) PYKERNELS_LAMBDA {
      results[i] = kKind == kAverage ? Vec{} : floor;
      winners[i] = Ints{} + int32_t(rows.begin * width.taps + columns.begin);
    });
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const T* from = static_cast<const T*>(task.input.x.data) + corner + channel +
                      (r * width.input + columns.begin) * stride;
      Ints tap = Ints{} + int32_t(r * width.taps + columns.begin);
      for (int64_t t = columns.size(); t > 0; --t, from += stride, tap += 1) {
        unroll<kPixels>([&](int i) PYKERNELS_LAMBDA {
          __builtin_prefetch(from + i * step + ahead);
          const Vec y = affine(load(from + i * step, lanes));
          if (kKind == kAverage) return void(results[i] += at_least(floor, y));
          if (kKind == kWinner) {
            winners[i] = y > results[i] ? tap : winners[i];
            winners[i] = y != y ? tap : winners[i];
          }
          results[i] = y != y ? y : at_least(y, results[i]);
        });
      }
    }
    unroll<kPixels>([&](int i) PYKERNELS_LAMBDA {
      const Spot<T, decltype(lanes), false, false> spot{pixel + i, channel, lanes};
      spot.store(task.out, kKind == kAverage ? results[i] * (1.f / task.shape.taps()) : results[i]);
      if (kKind != kWinner) return;
      store_raw(task.winners + spot.row * channels + channel, to_bytes(winners[i]), lanes);
    });
  });
}

template <class T, Kind kKind>
void pool_rows(const PoolTask& task, Range rows) {
  constexpr int kPixels = 4;
  const Axis &height = task.shape.height, &width = task.shape.width;
  const auto is_whole = [&](int64_t column) {
    return column < width.output && taps_inside(width, column).size() == width.taps;
  };
  for (int64_t index = rows.begin; index < rows.end; ++index) {
    const int64_t image = index / height.output, row = index % height.output;
    for (int64_t column = 0; column < width.output;) {
      const bool is_block = is_whole(column) && is_whole(column + kPixels - 1);
      (is_block ? pool_block<T, kKind, kPixels> : pool_block<T, kKind, 1>)(task, image, row,
                                                                           column);
      column += is_block ? kPixels : 1;
    }
  }
}

// The backward pass adds each tap's share into a tile of a row's pixels, and then gates the tile.
constexpr int kTileVectors = 256, kTileWidth = 16;

struct GradTile {
  int64_t row;  // of all images
  Range columns, channels;

  int64_t pitch() const { return ceil_div(channels.size(), kLanes); }
};

template <class T, bool kHasWinners>
void spread_grad(const PoolGradTask& given, const GradTile tile, Vec* values) {
  const PoolGradTask task = given;
  const int64_t channels = task.shape.in_channels;
  const Axis &height = task.shape.height, &width = task.shape.width;
  const int64_t image = tile.row / height.input, row = tile.row % height.input,
                pitch = tile.pitch();
  const Range rows = outputs_over(height, {row, row + 1}, {0, height.taps});
  const int64_t ahead = ceil_div(tile.columns.size(), width.stride);
  for (int64_t i = 0; i < tile.columns.size() * pitch; ++i) *opaque(values + i) = Vec{};
  for (int64_t t = 0; t < width.taps; ++t) {
    const Range columns = outputs_over(width, tile.columns, {t, t + 1});
    const int64_t place = columns.begin * width.stride + t - width.padding - tile.columns.begin;
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const int32_t tap = (row + height.padding - r * height.stride) * width.taps + t;
      const int64_t first = (image * height.output + r) * width.output + columns.begin;
      for_each_vector(tile.channels.size(), [&](int64_t offset, auto lanes) PYKERNELS_LAMBDA {
        const int64_t channel = tile.channels.begin + offset;
        Vec* to = values + place * pitch + offset / kLanes;
        for (int64_t pixel = first; pixel < first + columns.size(); ++pixel) {
          Vec grad = Spot<T, decltype(lanes), false, true>{pixel, channel,       lanes,
                                                           0,     pixel + ahead, channel}
                         .load(task.grad);
          if (kHasWinners) {
            __builtin_prefetch(task.winners + (pixel + ahead) * channels + channel);
            const Bytes won = load_raw<Bytes>(task.winners + pixel * channels + channel, lanes);
            grad = from_bytes(won) == tap ? grad : Vec{};
          }
          *std::exchange(to, to + width.stride * pitch) += grad;
        }
      });
    }
  }
}

template <class T, class Parts>
void gate_tile(const PoolGradTask& task, const GateStage gate, Parts parts, const GradTile tile,
               const Vec* values, int64_t split) {
  const float weight = task.winners ? 1.f : 1.f / task.shape.taps();
  const int count = tile.columns.size();
  const bool is_dense = tile.channels.size() == task.out.stride;
  const PixelRows run{tile.row * task.shape.width.input + tile.columns.begin, 1, count,
                      is_dense ? PixelRows::kNextRowsInOrder : PixelRows::kStripBelow, true};
  const int64_t pitch = tile.pitch();
  for_each_vector(tile.channels.size(), [&](int64_t offset, auto lanes) PYKERNELS_LAMBDA {
    const int64_t channel = tile.channels.begin + offset;
    const Vec* next = values + offset / kLanes;
    gate.store(parts, RunStrip<T, decltype(lanes)>{run, channel, channel, lanes},
               Share{split, false},
               [&](auto) PYKERNELS_LAMBDA { return *std::exchange(next, next + pitch) * weight; });
  });
}

int64_t jobs_for(const Context& context, const WindowShape& shape, int64_t rows) {
  const int64_t work = std::max(shape.in_pixels(), shape.out_pixels() * shape.taps() / 4);
  return std::min(rows, streaming_jobs(context, work * shape.in_channels));
}

}  // namespace

void run(const PoolTask& task, Context& context) {
  const Range rows{0, task.shape.batch * task.shape.height.output};
  const int64_t jobs = jobs_for(context, task.shape, rows.size());
  with_type(task.shape.dtype, [&]<class T>(T) {
    const auto pool = task.average   ? pool_rows<T, kAverage>
                      : task.winners ? pool_rows<T, kWinner>
                                     : pool_rows<T, kMaximum>;
    run_jobs(context, jobs, [&](int64_t job, int) { pool(task, rows.part(job, jobs)); });
  });
}

void run(const PoolGradTask& task, Context& context) {
  const Range all_rows{0, task.shape.batch * task.shape.height.input};
  const int64_t jobs = jobs_for(context, task.shape, all_rows.size());
  const int64_t channels = task.shape.in_channels, width = task.shape.width.input;
  const int64_t vectors = std::min<int64_t>(ceil_div(channels, kLanes), kTileWidth);
  const int64_t tiles =
      ceil_div(width, std::min<int64_t>(kTileVectors / vectors, 4 * kStripPixels));
  const GateStage gate(context, jobs, channels, task.gate, task.out,
                       outgrows_l2(task.shape.in_pixels() * channels, task.shape.dtype, context));
  with_type(task.shape.dtype, [&]<class T>(T) {
    run_jobs(context, jobs, [&](int64_t job, int) {
      Vec values[kTileVectors];
      const Range rows = all_rows.part(job, jobs);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        for_each_block({0, width}, ceil_div(width, tiles), [&](Range columns) {
          for_each_block({0, channels}, vectors * kLanes, [&](Range block) {
            const GradTile tile{row, columns, block};
            (task.winners ? spread_grad<T, true> : spread_grad<T, false>)(task, tile, values);
            gate.with_parts(
                [&](auto parts) { gate_tile<T>(task, gate, parts, tile, values, job); });
          });
        });
      }
      finish_streams();
    });
  });
  gate.finish();
}

}  // namespace pykernels::cpu
