// Convolutions that read their windows where they lie. They serve the shapes on which packing costs
// about as much as the product, and all that have groups or dilation.
#pragma once

#include <optional>

#include "cpu/epilogue.h"
#include "cpu/sliding_plan.h"

namespace pykernels::cpu {

struct SlidingConvolution {
  const ConvProblem& problem;
  const SlidingPlan& plan;
  Operand input;
  const Epilogue& epilogue;
  const float* packed = nullptr;  // a SlidingFilter's data
};

// The result goes to the problem's weights.
struct SlidingCorrelation {
  const ConvProblem& problem;
  const SlidingPlan& plan;
  Operand input, gradient;
};

void run_sliding(const SlidingConvolution& work, Context& context);
void run_sliding(const SlidingCorrelation& work, Context& context);

// A problem with its plan.
struct Sliding {
  ConvProblem problem;
  SlidingPlan plan;

  // Nothing, unless it costs less than the rival.
  static std::optional<Sliding> output(const ConvProblem& problem, Machine machine, double rival);
  static std::optional<Sliding> weight_grad(const WindowShape& shape, const Weights& result,
                                            Machine machine, double rival);

  void run(const Operand& input, const Epilogue& epilogue, const float* packed,
           Context& context) const {
    run_sliding(SlidingConvolution{problem, plan, input, epilogue, packed}, context);
  }

  void run(Operand input, Operand gradient, Context& context) const {
    if (problem.transposed) std::swap(input, gradient);
    run_sliding(SlidingCorrelation{problem, plan, input, gradient}, context);
  }

  std::string name() const;
};

// The form that a filter for any image size gets, without a place. It may be empty.
SlidingFilter packed_for_sliding(const ConvProblem& problem, Machine machine);

}  // namespace pykernels::cpu
