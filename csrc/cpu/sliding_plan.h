// Plans of sliding convolutions. Their costs compare with those of conv_plan.h.
#pragma once

#include <cmath>

#include "cpu/box.h"
#include "cpu/sliding_filter.h"

namespace pykernels::cpu {

// Channels and columns count within a group. A job with several groups has all of each.
struct SlidingJob {
  int64_t split;
  Range boxes, groups, channels, columns;

  // In the tensor, given how many a group has.
  Range all_channels(int64_t each) const { return spread(channels, each); }
  Range all_columns(int64_t each) const { return spread(columns, each); }

 private:
  Range spread(Range own, int64_t each) const {
    return {groups.begin * each + own.begin, (groups.end - 1) * each + own.end};
  }
};

struct SlidingPlan {
  bool is_dot;
  Cuts cuts;
  int64_t splits;  // parts of the boxes
  int64_t job_groups, job_channels, job_columns;
  int64_t pass_groups;  // staged together
  int64_t chunk_rows;   // outputs that are finished at a time
  bool packs_own;       // a job has one box, and packs each piece of the filter as it needs it
  double cost = INFINITY;

  int64_t jobs(const ConvProblem& problem) const {
    return splits * ceil_div(problem.shape.groups, job_groups) *
           ceil_div(problem.group_channels(), job_channels) *
           ceil_div(problem.group_columns(), job_columns);
  }

  SlidingJob job(const ConvProblem& problem, int64_t index) const {
    const int64_t split = index % splits;
    index /= splits;
    const auto next_block = [&](int64_t total, int64_t size) {
      const int64_t blocks = ceil_div(total, size);
      return Range{0, total}.block(std::exchange(index, index / blocks) % blocks, size);
    };
    return {split, Range{0, cuts.boxes()}.part(split, splits),
            next_block(problem.shape.groups, job_groups),
            next_block(problem.group_channels(), job_channels),
            next_block(problem.group_columns(), job_columns)};
  }
};

}  // namespace pykernels::cpu
