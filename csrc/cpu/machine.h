// What plans know of the processor.
#pragma once

#include "common/backend.h"

namespace pykernels::cpu {

struct Machine {
  int64_t threads, l2_bytes;
  int64_t l3_bytes = 32 << 20;  // that a few threads can count on
  bool has_spare_adders;        // vector adders that work beside the multiply-add units
  bool has_bf16_dot;            // at twice the rate of fp32

  bool has_dot_for(DType dtype) const { return dtype == DType::kBFloat16 && has_bf16_dot; }

  static const Machine& local();  // with no threads
  static Machine of(const Context& context);
};

}  // namespace pykernels::cpu
