// What Python can ask about a convolution without tensors.
#pragma once

#include <optional>

#include "common/tasks.h"

namespace pykernels::ops {

constexpr int64_t kLongestStep = 1 << 20;  // keeps all window arithmetic far from overflow
constexpr int64_t kMostPoolTaps = 256;     // a winner is one byte

using Dilation = std::optional<std::vector<int64_t>>;  // absent if there is none

// PlansTask's names. `cuda_device` is -1 for the CPU; x and weight are sizes.
std::vector<std::string> conv_plans(int cuda_device, DType dtype, const std::vector<int64_t>& x,
                                    const std::vector<int64_t>& weight,
                                    const std::vector<int64_t>& stride,
                                    const std::vector<int64_t>& padding, const Dilation& dilation,
                                    int64_t groups, bool input_grad, bool weight_grad);

}  // namespace pykernels::ops
