// Collects the jobs' blocks of a weight gradient. Splits are added in a fixed order.
#pragma once

#include "cpu/conv_plan.h"

namespace pykernels::cpu {

// Of so many vectors, `pitch` floats apart.
inline Vec sum_of_splits(const float* at, int64_t splits, int64_t pitch) {
  if (const int64_t half = splits / 2; half > 8) {
    return sum_of_splits(at, half, pitch) + sum_of_splits(at + half * pitch, splits - half, pitch);
  }
  Vec sum = load(at);
  for (int64_t split = 1; split < splits; ++split) sum += load(at + split * pitch);
  return sum;
}

class WeightGrad {
 public:
  WeightGrad(Context& context, const ConvProblem& problem, const ConvPlan& plan);

  // The matrix [tap][channel][column] that a job fills for its index-th block of columns, before it
  // calls done().
  float* matrix(int64_t job, int worker, int64_t index) const {
    return matrices_ + (plan_.splits == 1 ? worker : job) * job_pitch_ + index * block_pitch_;
  }
  int64_t pitch() const { return pitch_; }
  void done(int64_t job, int worker, int64_t index) const;

  void finish(Context& context) const;

 private:
  FilterBlock block_of(int64_t job, int64_t index) const;

  const ConvProblem& problem_;
  const ConvPlan& plan_;
  Filter filter_;
  int64_t pitch_, block_pitch_, job_pitch_;
  float* matrices_;
};

}  // namespace pykernels::cpu
