// The per-channel step of batch norm, forward and backward, for every backend.
// `Access` supplies static load(Parameter, channel) and store(Parameter, channel, value). A value
// is a float, or a CPU's vector of the channels from there on, which also needs square_root(value).
#pragma once

#include <math.h>

#include "common/tasks.h"

namespace pykernels {

PYKERNELS_SHARED Parameter row_of(const Table& table, int row) { return {table[row], 1}; }

template <class Access, class Value>
PYKERNELS_SHARED Value square_root(Value value) {
  if constexpr (std::is_same_v<Value, float>)
    return sqrtf(value);
  else
    return Access::square_root(value);
}

// `batches_before` is the value of *task.batches before this step, or anything without it.
template <class Access>
PYKERNELS_SHARED void affine_step(const AffineTask& task, int64_t c, int64_t batches_before) {
  using Value = decltype(Access::load(task.bias, c));
  // A conv's bias is never added to its output: it only moves the mean.
  const Value conv_bias = task.conv_bias ? Access::load(task.conv_bias, c) : Value{};
  Value shift = task.bias ? Access::load(task.bias, c) : Value{};
  Value center, variance;
  if (task.moments) {
    center = Access::load(row_of(task.moments, kMean), c);
    variance = Access::load(row_of(task.moments, kVariance), c);
    shift += conv_bias - conv_bias;  // a bias that is not finite still spoils its channel
    if (task.running_mean) {
      const float rate = task.cumulative ? 1.f / float(batches_before + 1) : task.momentum;
      const Value unbiased = variance * (float(task.count) / float(task.count - 1));
      const Value mean = Access::load(task.running_mean, c);
      const Value var = Access::load(task.running_var, c);
      Access::store(task.running_mean, c, (1.f - rate) * mean + rate * (center + conv_bias));
      Access::store(task.running_var, c, (1.f - rate) * var + rate * unbiased);
    }
  } else {
    center = Access::load(task.running_mean, c) - conv_bias;
    variance = Access::load(task.running_var, c);
  }
  const Value inverse_std = 1.f / square_root<Access>(variance + task.eps);
  Access::store(row_of(task.affine, kCenter), c, center);
  Access::store(row_of(task.affine, kScale), c,
                task.weight ? Access::load(task.weight, c) * inverse_std : inverse_std);
  Access::store(row_of(task.affine, kShift), c, shift);
  Access::store(row_of(task.affine, kInverseStd), c, inverse_std);
}

template <class Access>
PYKERNELS_SHARED void affine_grad_step(const AffineGradTask& task, int64_t c) {
  using Value = decltype(Access::load(task.bias_grad, c));
  const Value scale = Access::load(row_of(task.affine, kScale), c),
              inverse_std = Access::load(row_of(task.affine, kInverseStd), c);
  const Value sum = task.affine_grad ? Access::load(row_of(task.affine_grad, kShift), c) : Value{};
  const Value weight_grad =
      task.affine_grad ? Access::load(row_of(task.affine_grad, kScale), c) * inverse_std : Value{};
  if (task.weight_grad) Access::store(task.weight_grad, c, weight_grad);
  if (task.bias_grad) Access::store(task.bias_grad, c, sum);
  if (task.conv_bias_grad) {  // batch statistics cancel the bias, but not an overflow
    Access::store(task.conv_bias_grad, c, task.batch_statistics ? sum - sum : sum * scale);
  }
  if (!task.slopes) return;

  const Value share = -scale / float(task.count);
  const Value slope = task.batch_statistics ? share * inverse_std * weight_grad : Value{};
  const Value offset = task.batch_statistics ? share * sum : Value{};
  if (task.accumulate) {
    Access::store(row_of(task.slopes, kSlope), c,
                  Access::load(row_of(task.slopes, kSlope), c) + slope);
    Access::store(row_of(task.slopes, kOffset), c,
                  Access::load(row_of(task.slopes, kOffset), c) + offset);
  } else {
    Access::store(row_of(task.slopes, kPivot), c, Access::load(row_of(task.affine, kCenter), c));
    Access::store(row_of(task.slopes, kSlope), c, slope);
    Access::store(row_of(task.slopes, kOffset), c, offset);
    Access::store(row_of(task.slopes, kGain), c, scale);
  }
}

}  // namespace pykernels
