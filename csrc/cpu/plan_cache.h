// Searching for a plan can take longer than a small convolution does, so each thread remembers its
// latest plans. The key holds all that a plan depends on.
#pragma once

#include <array>

#include "cpu/conv_plan.h"

namespace pykernels::cpu {

template <auto& kSearch>
auto remembered(const ConvProblem& problem, Machine machine) {
  constexpr int kIndexBits = 9;
  const WindowShape& shape = problem.shape;
  const Axis &down = shape.height, &across = shape.width;
  const int64_t kind = int64_t(shape.dtype) << 2 | problem.transposed << 1 | problem.packed;
  const std::array key{machine.threads,    kind,         shape.batch,   shape.in_channels,
                       down.input,         down.taps,    down.stride,   down.padding,
                       across.input,       across.taps,  across.stride, across.padding,
                       shape.out_channels, shape.groups, down.dilation, across.dilation};
  uint64_t hash = 0;
  for (const int64_t part : key) hash = (hash + part) * 0x9e3779b97f4a7c15;

  using Plan = decltype(kSearch(problem, machine));
  thread_local std::vector<std::pair<std::decay_t<decltype(key)>, Plan>> plans(1 << kIndexBits);
  auto& entry = plans[hash >> (64 - kIndexBits)];
  if (entry.first != key) entry = {key, kSearch(problem, machine)};
  return entry.second;
}

}  // namespace pykernels::cpu
