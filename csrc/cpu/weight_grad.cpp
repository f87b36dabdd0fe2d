#include "cpu/weight_grad.h"

namespace pykernels::cpu {

WeightGrad::WeightGrad(Context& context, const ConvProblem& problem, const ConvPlan& plan)
    : problem_(problem),
      plan_(plan),
      filter_(problem.phase(0).filter),
      pitch_(padded_pitch(plan.column_block)) {
  const int64_t size = round_up(filter_.taps() * plan.job_channels, kTileRows) * pitch_;
  block_pitch_ = plan.is_one_block && plan.splits == 1 ? 0 : size;
  job_pitch_ =
      round_up(size + (ceil_div(plan.job_columns, plan.column_block) - 1) * block_pitch_, 16) +
      kMatrixGapBytes / sizeof(float);
  const int64_t jobs = plan.jobs(problem);
  matrices_ = common_scratch(context, Common::kWeightGrad,
                             job_pitch_ * (plan.splits == 1 ? workers_for(context, jobs) : jobs));
}

FilterBlock WeightGrad::block_of(int64_t job, int64_t index) const {
  const auto [channels, columns] = plan_.job(problem_, job).block;
  return {channels, columns.block(index, plan_.column_block)};
}

void WeightGrad::done(int64_t job, int worker, int64_t index) const {
  if (plan_.splits > 1) return;
  write_filter(filter_, block_of(job, index), matrix(job, worker, index), pitch_);
}

void WeightGrad::finish(Context& context) const {
  if (plan_.splits == 1) return;
  // A piece is one vector of columns of one job's block.
  const int64_t across = ceil_div(plan_.job_columns, kLanes);
  const int64_t pieces = plan_.jobs(problem_) / plan_.splits * across;
  const int64_t elements = plan_.splits * filter_.taps() * problem_.channels() * problem_.columns();
  const int64_t jobs = std::min(pieces, streaming_jobs(context, elements));
  run_jobs(context, jobs, [&](int64_t job, int) {
    const Range own = Range{0, pieces}.part(job, jobs);
    for (int64_t piece = own.begin; piece < own.end; ++piece) {
      const int64_t first_job = piece / across * plan_.splits, column = piece % across * kLanes;
      const int64_t index = column / plan_.column_block, offset = column % plan_.column_block;
      FilterBlock block = block_of(first_job, index);
      block.columns = block.columns.block(offset / kLanes, kLanes);
      if (block.columns.size() <= 0) continue;
      float* total = matrix(first_job, 0, index) + offset;
      for (int64_t row = 0; row < filter_.taps() * block.channels.size(); ++row) {
        float* at = total + row * pitch_;
        store(at, sum_of_splits(at, plan_.splits, job_pitch_));
      }
      write_filter(filter_, block, total, pitch_);
    }
  });
}

}  // namespace pykernels::cpu
