// The weight gradient of a sliding convolution. A row of a window lies end to end in a box's patch,
// so its taps and channels together fill the lanes, and the gradient is broadcast:
//   [columns x outputs] x [outputs x (tap row, tap column, channel)]
// A register tile skips the outputs for which its taps lie in the padding. With bf16 dot products,
// a step is two neighbouring outputs. A job owns a range of boxes and a block of the filter.
#include "cpu/product_math.h"
#include "cpu/sliding.h"
#include "cpu/weight_grad.h"

namespace pykernels::cpu {
namespace {

struct WindowTile {
  const float* windows[kSlidingVectors];  // each vector's place in the window at position 0
  float* sums[kSlidingVectors];           // and in the first column's sums
  const int64_t* offsets;                 // of each step's window
  std::span<const Range> steps;
  const float* gradient;
  int64_t gradient_pitch, sums_pitch;
};

template <bool kDot, int kRows, int kVectors>
__attribute__((noinline)) void add_tile(const WindowTile& tile, int64_t column) {
  Vec sums[kRows][kVectors];
  const auto each = [](auto body) PYKERNELS_LAMBDA {
    unroll<kRows>([&](int i) PYKERNELS_LAMBDA {
      unroll<kVectors>([&](int j) PYKERNELS_LAMBDA { body(i, j); });
    });
  };
  each([&](int i, int j) PYKERNELS_LAMBDA { sums[i][j] = Vec{}; });
  const WindowTile own = tile;
  for (const Range steps : own.steps) {
    const float* gradient = own.gradient + steps.begin * own.gradient_pitch + column;
#pragma GCC unroll 1
    for (int64_t step = steps.begin; step < steps.end; ++step, gradient += own.gradient_pitch) {
      Vec window[kVectors];
      unroll<kVectors>(
          [&](int j) PYKERNELS_LAMBDA { window[j] = load(own.windows[j] + own.offsets[step]); });
      unroll<kRows>([&](int i) PYKERNELS_LAMBDA {
        const Vec value = repeat_words<1>(gradient + i);
        unroll<kVectors>(
            [&](int j) PYKERNELS_LAMBDA { add_products<kDot>(sums[i][j], value, window[j]); });
      });
    }
  }
  each([&](int i, int j) PYKERNELS_LAMBDA {
    float* at = own.sums[j] + (column + i) * own.sums_pitch;
    store(at, load(at) + sums[i][j]);
  });
}

// A job's sums: [group][column][tap row][tap column][channel], with tap rows of whole vectors.
struct BlockSums {
  int64_t tap_rows, run;
  int64_t row_pitch = round_up(run, kLanes), pitch = padded_pitch(tap_rows * row_pitch);
};

// Each word of `low` becomes itself and the same word of `high`, as two bf16.
template <bool kDot>
void pair_up(float* low, const float* high, int64_t count) {
  if constexpr (kDot) {
    for (int64_t i = 0; i < count; i += kLanes)
      store(low + i, interleave_as_bf16(load(low + i), load(high + i)));
  }
}

struct WeightJob {
  // The steps whose windows meet the padding alike end before `end`.
  struct Kind {
    TapRectangle taps;
    int64_t end;
  };

  struct Scratch {
    Lookahead lookahead;
    Box box, next;
    PixelList inputs, outputs;
    int64_t* offsets;
    Kind* kinds;
    Range* ranges;
    float *patch, *gradient, *sums;
  };

  const SlidingCorrelation& work;
  const Boxes& boxes;
  const SlidingJob job;
  Scratch scratch;
  float* const sums;

  const bool is_dot = work.plan.is_dot;
  const int64_t groups = job.groups.size(), pitch = job.channels.size();
  const Range channels = job.all_channels(work.problem.group_channels());
  const Range columns = job.all_columns(work.problem.group_columns());
  const BlockSums layout{boxes.height.taps, boxes.width.taps * pitch};
  const int64_t gradient_pitch = padded_pitch(columns.size());
  int64_t steps = 0, kinds = 0;

  void run() {
    std::fill_n(sums, columns.size() * layout.pitch, 0.f);
    scratch.next.set(boxes, job.boxes.begin, is_dot);
    for (int64_t index = job.boxes.begin; index < job.boxes.end; ++index) {
      std::swap(scratch.box, scratch.next);
      scratch.lookahead.clear();
      if (index + 1 < job.boxes.end) {
        scratch.next.set(boxes, index + 1, is_dot);
        scratch.next.foresee_inputs(scratch.lookahead, work.input, channels);
        scratch.next.for_each_long_output_run(
            [&](PixelRun run) { work.gradient.foresee(scratch.lookahead, run, columns); });
      }
      if (scratch.box.outputs() == 0) continue;
      with_dot(is_dot, [&](auto dot) {
        load_gradient<dot()>();
        add_box<dot()>(load_patch<dot()>());
      });
    }
  }

  // With kDot, the second outputs of all steps are staged after the first ones.
  template <bool kDot>
  void load_gradient() {
    PixelList list = scratch.outputs;
    list.count = kinds = 0;
    const int64_t most = scratch.box.outputs(), advance = (boxes.width.advance * pitch) << kDot;
    int64_t count = 0;
    scratch.box.for_each_output_run(
        [&](PixelRun run, int64_t position) PYKERNELS_LAMBDA {
          const int64_t firsts = (run.count + kDot) >> kDot;
          list.add({run.first, run.step << kDot, firsts}, count, 1);
          if (kDot) list.add({run.first + run.step, 2 * run.step, run.count / 2}, most + count, 1);
          for (int64_t i = 0; i < firsts; ++i)
            scratch.offsets[count + i] = position * pitch + i * advance;
          count += firsts;
        },
        [&](TapRectangle taps) PYKERNELS_LAMBDA { scratch.kinds[kinds++] = {taps, count}; });
    steps = count;
    float* seconds = scratch.gradient + most * gradient_pitch;
    if (kDot && 2 * steps > most) std::fill_n(seconds, steps * gradient_pitch, 0.f);
    stage(work.gradient, list, columns, 1, {scratch.gradient, gradient_pitch});
    pair_up<kDot>(scratch.gradient, seconds, steps * gradient_pitch);
  }

  template <bool kDot>
  Patch load_patch() {
    const Box& box = scratch.box;
    const int64_t size = box.positions() * pitch, neighbour = kDot * boxes.width.advance * pitch;
    const Patch patch{scratch.patch, pitch, part_pitch(size + neighbour + kLanes)};
    for (int64_t group = 0; group < groups; ++group) {
      float* part = patch.data + group * patch.part_pitch;
      std::fill(box.is_padded() ? part : part + size, part + patch.part_pitch, 0.f);
    }
    box.list_inputs(scratch.inputs);
    stage(work.input, scratch.inputs, channels.block(0, pitch), groups, patch);
    for (int64_t group = 0; group < groups; ++group) {
      float* part = patch.data + group * patch.part_pitch;
      pair_up<kDot>(part, part + neighbour, size);
    }
    return patch;
  }

  template <bool kDot>
  void add_box(const Patch& patch) {
    const int64_t across = layout.row_pitch / kLanes, vectors = layout.tap_rows * across;
    const int64_t own_columns = job.columns.size(), row_tiles = ceil_div(own_columns, kTileRows);
    const int64_t panels = ceil_div(vectors, kSlidingVectors);
    const int64_t tile_lines = ceil_div(scratch.lookahead.lines(), panels * groups * row_tiles);
    for (int64_t panel = 0; panel < panels; ++panel) {
      const Range own = Range{0, vectors}.part(panel, panels);
      WindowTile tile{.offsets = scratch.offsets,
                      .gradient = scratch.gradient,
                      .gradient_pitch = gradient_pitch,
                      .sums_pitch = layout.pitch};
      TapRectangle taps{{INT64_MAX, 0}, {INT64_MAX, 0}};
      for (int64_t j = 0; j < own.size(); ++j) {
        const int64_t row = (own.begin + j) / across, first = (own.begin + j) % across * kLanes;
        tile.windows[j] = patch.data + row * scratch.box.row_pitch() * pitch + first;
        tile.sums[j] = sums + (own.begin + j) * kLanes;
        taps.include({{row, row + 1}, {first / pitch, ceil_div(first + kLanes, pitch)}});
      }
      tile.steps = steps_that_meet(taps);
      for (int64_t group = 0; group < groups && !tile.steps.empty(); ++group) {
        for (int64_t index = 0; index < row_tiles; ++index) {
          const Range rows = Range{0, own_columns}.part(index, row_tiles);
          scratch.lookahead.fetch(tile_lines);
          with_count<1, kTileRows>(rows.size(), [&](auto height) PYKERNELS_LAMBDA {
            with_count<1, kSlidingVectors>(own.size(), [&](auto width) PYKERNELS_LAMBDA {
              add_tile<kDot, height(), width()>(tile, group * own_columns + rows.begin);
            });
          });
        }
        for (int64_t j = 0; j < own.size(); ++j) tile.windows[j] += patch.part_pitch;
      }
    }
  }

  std::span<const Range> steps_that_meet(TapRectangle taps) const {
    const auto overlap = [](Range a, Range b) { return a.begin < b.end && b.begin < a.end; };
    size_t count = 0;
    for (int64_t i = 0, begin = 0; i < kinds; begin = scratch.kinds[i++].end) {
      const auto& [met, end] = scratch.kinds[i];
      if (!overlap(met.rows, taps.rows) || !overlap(met.columns, taps.columns)) continue;
      if (count > 0 && scratch.ranges[count - 1].end == begin) {
        scratch.ranges[count - 1].end = end;
      } else {
        scratch.ranges[count++] = {begin, end};
      }
    }
    return {scratch.ranges, count};
  }
};

// Adds up the splits of a job's sums, in a fixed order, and writes these columns of its block.
void write_sums(const ConvProblem& problem, const SlidingJob& job, Range own, float* sums,
                int64_t splits, int64_t split_pitch) {
  // A column's sums are a matrix with a row for each tap: a block of the filter's transpose.
  Filter filter = problem.phase(0).filter;
  std::swap(filter.channel_stride, filter.column_stride);
  const BlockSums layout{filter.height, filter.width * job.channels.size()};
  for (int64_t index = own.begin; index < own.end; ++index) {
    float* matrix = sums + index * layout.pitch;
    for (int64_t row = 0; row < layout.tap_rows; ++row) {
      for (int64_t i = 0; i < layout.run && (splits > 1 || layout.run % kLanes); i += kLanes) {
        const float* from = matrix + row * layout.row_pitch + i;
        store(matrix + row * layout.run + i, sum_of_splits(from, splits, split_pitch));
      }
    }
    const int64_t column = job.columns.begin + index % job.columns.size();
    write_filter(group_of(filter, problem, job.groups.begin + index / job.columns.size()),
                 {{column, column + 1}, job.channels}, matrix, job.channels.size());
  }
}

}  // namespace

void run_sliding(const SlidingCorrelation& work, Context& context) {
  const ConvProblem& problem = work.problem;
  const SlidingPlan& plan = work.plan;
  const Boxes boxes{problem.phase(0), plan.cuts};
  const int64_t splits = plan.splits, jobs = plan.jobs(problem);
  const int64_t columns = plan.job_groups * plan.job_columns, outputs = boxes.outputs();
  const int64_t channels = plan.job_channels;
  const int64_t size =
      columns * widest_pitch(boxes.height.taps * round_up(boxes.width.taps * channels, kLanes));
  const int64_t job_pitch = size + kMatrixGapBytes / sizeof(float);
  float* shared = common_scratch(context, Common::kWeightGrad, splits > 1 ? jobs * job_pitch : 0);
  const int64_t patch = part_pitch((boxes.positions() + boxes.width.advance) * channels + kLanes);
  const PerWorker scratch(context, jobs, [&](Arena& arena) {
    return WeightJob::Scratch{Lookahead(arena),
                              Box(arena, boxes.rows(), boxes.columns()),
                              Box(arena, boxes.rows(), boxes.columns()),
                              PixelList(arena, boxes.positions()),
                              PixelList(arena, outputs),
                              arena.take<int64_t>(outputs),
                              arena.take<WeightJob::Kind>(boxes.rows() * boxes.columns()),
                              arena.take<Range>(boxes.rows() * boxes.columns()),
                              arena.take<float>(plan.job_groups * patch),
                              arena.take<float>(2 * outputs * widest_pitch(columns)),
                              arena.take<float>(splits > 1 ? 0 : size)};
  });
  run_jobs(context, jobs, [&](int64_t index, int worker) {
    const WeightJob::Scratch own = scratch[worker];
    WeightJob job{work, boxes, plan.job(problem, index), own,
                  splits > 1 ? shared + index * job_pitch : own.sums};
    job.run();
    if (splits == 1) write_sums(problem, job.job, {0, job.columns.size()}, job.sums, 1, 0);
  });
  if (splits == 1) return;

  const int64_t all = jobs / splits * columns, writers = streaming_jobs(context, jobs * size);
  run_jobs(context, writers, [&](int64_t writer, int) {
    const Range own = Range{0, all}.part(writer, writers);
    for (int64_t block = own.begin / columns; block * columns < own.end; ++block) {
      const SlidingJob job = plan.job(problem, block * splits);
      const Range part{std::max<int64_t>(own.begin - block * columns, 0),
                       std::min(own.end - block * columns, job.groups.size() * job.columns.size())};
      write_sums(problem, job, part, shared + block * splits * job_pitch, splits, job_pitch);
    }
  });
}

}  // namespace pykernels::cpu
