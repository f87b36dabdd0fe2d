// A depthwise convolution at inference, straight from its input's rows to its output's. With no
// prologue to run, few values are read often enough to repay a copy.
#pragma once

#include "cpu/depthwise_plan.h"

namespace pykernels::cpu {

bool can_run_directly(const ConvTask& task, const Machine& machine);

// `rows` are the output's, of all images. `zeros` has room for a pixel.
void run_directly(const ConvTask& task, Range rows, Range channels, const Vec* filter,
                  int64_t group, Vec* zeros);

}  // namespace pykernels::cpu
