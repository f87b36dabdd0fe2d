// Direct convolution of any geometry, as products over packed windows.
//
// Output:          [outputs x (tap, channel)] x [(tap, channel) x columns]. A job owns a range of
//                  outputs and of columns.
// Weight gradient: [(tap, channel) x outputs] x [outputs x columns]. A job owns a block of the
//                  filter and a range of the outputs that are summed over.
#include "cpu/conv.h"

namespace pykernels::cpu {
namespace {

struct OutputJob {
  struct Scratch {
    Lookahead lookahead;
    WindowPacker packer;
    int64_t* pixels;
    float *windows, *sums, *filter, *taps;
  };

  const Convolution& work;
  const ConvPhase& phase;
  const PackedFilter& filter;  // all of it, or one without a place if the job packs its own
  const Job job;
  Scratch scratch;

  const ConvPlan& plan = work.plan;
  const Grid& grid = phase.grid;
  const Range outputs = Range{0, grid.outputs()}.part(job.split, plan.splits);
  const Range channels = job.block.channels, columns = job.block.columns;
  const int64_t column_blocks = ceil_div(columns.size(), plan.column_block);
  const int64_t sums_pitch = padded_pitch(plan.column_block);

  void run(Range block, bool opens) {
    const int64_t depth = grid.taps() * channels.size();  // some phases of a gradient have none
    const Factor windows =
        Factor::rows(plan.algorithm.format, block.size(), depth).at(scratch.windows);
    scratch.packer.pack(grid, work.input, block, channels, windows);
    grid.for_each_run(block, [&](const Run& run) {
      const int64_t first = phase.pixel(run.image, run.row, run.column), step = phase.width.step;
      for (int64_t i = 0; i < run.length; ++i) scratch.pixels[run.first + i] = first + i * step;
    });
    for (int64_t index = 0; index < column_blocks; ++index) {
      const Range own = columns.block(index, plan.column_block);
      foresee(block, index, depth);
      multiply({windows, filter_of(own), scratch.sums, sums_pitch, false, filter_after(own)},
               scratch.lookahead);
      work.epilogue.store({scratch.sums, sums_pitch, scratch.pixels, block.size(), own},
                          {job.split, opens});
    }
  }

  Factor filter_of(Range own) const {
    if (!plan.is_one_block) return filter[0].part(own);
    const PackedFilter packed =
        PackedFilter(plan.algorithm, grid.taps(), channels.size(), own.size()).at(scratch.filter);
    packed.fill(phase.filter, {channels, own}, scratch.taps);
    return packed[0];
  }

  const float* filter_after(Range own) const {
    if (!plan.filter_is_far) return nullptr;
    return filter[0]
        .part(own.end < columns.end ? columns.after(own) : columns)
        .as_multiplied()
        .data;
  }

  void foresee(Range block, int64_t index, int64_t depth) {
    Lookahead& lookahead = scratch.lookahead;
    const Range own = columns.block(index, plan.column_block);
    lookahead.clear();
    grid.for_each_run(block, [&](const Run& run) {
      work.epilogue.foresee(lookahead, {scratch.pixels[run.first], phase.width.step, run.length},
                            own);
    });
    if (plan.is_one_block) cpu::foresee(lookahead, phase.filter, {channels, columns.after(own)});
    grid.foresee(lookahead, work.input, outputs.after(block).part(index, column_blocks), channels);
    lookahead.spread_over(turns_of(plan.algorithm.format, block.size(), own.size(), depth));
  }
};

struct WeightJob {
  struct Scratch {
    Lookahead lookahead;
    WindowPacker packer;
    float *windows, *gradient;
  };

  const Correlation& work;
  const int64_t index;
  const int worker;
  Scratch scratch;

  const ConvPlan& plan = work.plan;
  const Job job = plan.job(work.problem, index);
  const Grid grid = work.problem.phase(0).grid;
  const Grid flat = Grid::flat(grid.outputs());  // the gradient's
  const Range outputs = Range{0, grid.outputs()}.part(job.split, plan.splits);
  const Range channels = job.block.channels, columns = job.block.columns;
  const int64_t column_blocks = ceil_div(columns.size(), plan.column_block);

  void run(Range block, bool foresees_gradient) {
    const Factor windows = packed(grid, work.input, block, channels, scratch.windows);
    for (int64_t i = 0; i < column_blocks; ++i) {
      const Range own = columns.block(i, plan.column_block);
      const Factor gradient = packed(flat, work.gradient, block, own, scratch.gradient);
      foresee(block, i, foresees_gradient);
      multiply({windows, gradient, work.result.matrix(index, worker, i), work.result.pitch(),
                block.begin > outputs.begin},
               scratch.lookahead);
      if (block.end == outputs.end) work.result.done(index, worker, i);
    }
  }

  Factor packed(const Grid& over, const Operand& operand, Range block, Range own,
                float* out) const {
    const Factor factor =
        Factor::columns(plan.algorithm.format, over.taps() * own.size(), block.size()).at(out);
    scratch.packer.pack(over, operand, block, own, factor);
    return factor;
  }

  void foresee(Range block, int64_t i, bool gradient_too) {
    Lookahead& lookahead = scratch.lookahead;
    const Range next = outputs.after(block), own = columns.block(i, plan.column_block);
    const bool is_last = i + 1 == column_blocks;
    lookahead.clear();
    grid.foresee(lookahead, work.input, next.part(i, column_blocks), channels);
    if (gradient_too) {
      flat.foresee(lookahead, work.gradient, is_last ? next : block,
                   columns.block(is_last ? 0 : i + 1, plan.column_block));
    }
    lookahead.spread_over(
        turns_of(plan.algorithm.format, grid.taps() * channels.size(), own.size(), block.size()));
  }
};

// What the jobs of an output share.
class OutputJobs {
 public:
  OutputJobs(const Convolution& work, Context& context) : work_(work) {
    const ConvProblem& problem = work.problem;
    int64_t size = 0;
    for (int64_t i = 0; i < problem.phases(); ++i) {
      const Grid& grid = grids_.emplace_back(phases_.emplace_back(problem.phase(i)).grid);
      size +=
          filters_.emplace_back(plan_.algorithm, grid.taps(), channels_, problem.columns()).size();
    }
    if (work.packed) {
      filters_[0] = filters_[0].at(work.packed);
    } else if (!plan_.is_one_block) {
      float* place = common_scratch(context, Common::kFilter, size);
      for (size_t i = 0; i < filters_.size(); place += filters_[i++].size()) {
        filters_[i] = filters_[i].at(place);
        filters_[i].pack(phases_[i].filter, context);
      }
    }
  }

  OutputJob::Scratch carve(Arena& arena) const {
    const int64_t rows = plan_.row_block, columns = plan_.column_block;
    int64_t windows = 0;
    for (const Grid& grid : grids_) {
      windows = std::max(
          windows, Factor::rows(plan_.algorithm.format, rows, grid.taps() * channels_).size());
    }
    const PackedFilter own(plan_.algorithm, grids_[0].taps(), channels_, columns);
    return {Lookahead(arena),
            WindowPacker(arena, grids_, rows, channels_, channels_),
            arena.take<int64_t>(rows),
            arena.take<float>(windows),
            arena.take<float>(round_up(rows, kTileRows) * padded_pitch(columns)),
            arena.take<float>(plan_.is_one_block ? own.size() : 0),
            arena.take<float>(plan_.is_one_block ? own.scratch_size(columns) : 0)};
  }

  OutputJob job(int64_t index, int64_t phase, OutputJob::Scratch scratch) const {
    return {work_, phases_[phase], filters_[phase], plan_.job(work_.problem, index), scratch};
  }

 private:
  const Convolution& work_;
  const ConvPlan& plan_ = work_.plan;
  const int64_t channels_ = work_.problem.channels();
  std::vector<ConvPhase> phases_;
  std::vector<Grid> grids_;
  std::vector<PackedFilter> filters_;
};

WeightJob::Scratch carve_for(const Correlation& work, Arena& arena) {
  const ConvPlan& plan = work.plan;
  const Grid grid = work.problem.phase(0).grid;
  const auto size = [&](int64_t count) {
    return Factor::columns(plan.algorithm.format, count, plan.row_block).size();
  };
  return {
      Lookahead(arena),
      WindowPacker(arena, {&grid, 1}, plan.row_block, work.problem.channels(), plan.job_channels),
      arena.take<float>(size(grid.taps() * plan.job_channels)),
      arena.take<float>(size(plan.column_block))};
}

}  // namespace

void run_direct(const Convolution& work, Context& context) {
  const OutputJobs outputs(work, context);
  const int64_t jobs = work.plan.jobs(work.problem);
  const PerWorker scratch(context, jobs, [&](Arena& arena) { return outputs.carve(arena); });
  run_jobs(context, jobs, [&](int64_t index, int worker) {
    bool opens = true;
    for (int64_t phase = 0; phase < work.problem.phases(); ++phase) {
      OutputJob job = outputs.job(index, phase, scratch[worker]);
      for_each_block(job.outputs, work.plan.row_block,
                     [&](Range block) { job.run(block, std::exchange(opens, false)); });
    }
  });
}

void run_direct(const Correlation& work, Context& context) {
  const int64_t jobs = work.plan.jobs(work.problem);
  const PerWorker scratch(context, jobs, [&](Arena& arena) { return carve_for(work, arena); });
  run_jobs(context, jobs, [&](int64_t index, int worker) {
    WeightJob job{work, index, worker, scratch[worker]};
    for_each_block(job.outputs, work.plan.row_block, [&](Range block) { job.run(block, true); });
  });
}

void run_direct(const Correlation& weights, const Convolution& data, Context& context) {
  const OutputJobs outputs(data, context);
  const int64_t jobs = data.plan.splits;
  const PerWorker scratch(context, jobs, [&](Arena& arena) {
    return std::pair{carve_for(weights, arena), outputs.carve(arena)};
  });
  run_jobs(context, jobs, [&](int64_t index, int worker) {
    WeightJob first{weights, index, worker, scratch[worker].first};
    OutputJob second = outputs.job(index, 0, scratch[worker].second);
    for_each_block(first.outputs, data.plan.row_block, [&](Range block) {
      first.run(block, false);
      second.run(block, block.begin == first.outputs.begin);
    });
  });
}

}  // namespace pykernels::cpu
