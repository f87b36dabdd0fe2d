// Convolution tasks: plan, pick the epilogue, run the planned algorithm.
#include "cpu/conv.h"

#include "cpu/conv_dots.h"
#include "cpu/kernels.h"
#include "cpu/plan_cache.h"
#include "cpu/sliding.h"
#include "cpu/space_to_depth.h"
#include "cpu/winograd_taps.h"

namespace pykernels::cpu {
namespace {

template <class Work>
void run_planned(const Work& work, Context& context) {
  work.plan.algorithm.scheme ? run_winograd(work, context) : run_direct(work, context);
}

// Calls body(algorithm, filter, offset) for each form that a PackTask keeps after the sliding one,
// and gives the size of all.
template <class Body>
int64_t for_each_packing(const ConvProblem& problem, const SlidingFilter& first, Machine machine,
                         Body body) {
  int64_t offset = first.size();
  for (const Algorithm& algorithm : algorithms_for(problem, machine)) {
    const PackedFilter filter(algorithm, problem.shape.taps(), problem.channels(),
                              problem.columns());
    body(algorithm, filter, std::exchange(offset, offset + filter.size()));
  }
  return offset;
}

// Without a stride, the data gradient's filter has the same gradient, with the input and the output
// in each other's roles. Then it is the other of the two that is read once for each tap.
std::pair<ConvProblem, ConvPlan> weight_grad_of(const WindowShape& shape,
                                                const Weights& weight_grad, Machine machine) {
  const bool swaps = shape.height.stride == 1 && shape.width.stride == 1 && shape.taps() > 1 &&
                     shape.in_channels > shape.out_channels && shape.out_channels >= kPanel;
  const ConvProblem problem(shape, weight_grad, swaps);
  return {problem, remembered<plan_weight_grad>(problem, machine)};
}

std::optional<Sliding> sliding_weight_grad(const WindowShape& shape, const Weights& weight_grad,
                                           Machine machine) {
  const double rival = weight_grad_of(SpaceToDepth(shape).shape(), {}, machine).second.cost;
  return Sliding::weight_grad(shape, weight_grad, machine, rival);
}

// A thin slice of a wide buffer, as in a dense block, crowds into a few of L2's sets. If both of
// Winograd's passes would fetch two such tensors from memory, they are combined beforehand.
Gradient compacted(const ConvGradTask& task, const ConvPlan& data_plan, Context& context) {
  const WindowShape& shape = task.shape;
  const int64_t channels = shape.out_channels;
  const int64_t bytes = shape.out_pixels() * channels * size_of(shape.dtype);
  if (!task.weight_grad || !data_plan.algorithm.scheme || !task.gradient.z ||
      task.gradient.grad.stride < 4 * channels || bytes < 2 * Machine::local().l2_bytes) {
    return task.gradient;
  }
  const Tensor out{common_scratch(context, Common::kInput, ceil_div(bytes, sizeof(float))),
                   channels};
  const Extent extent{shape.dtype, false, shape.batch, channels, shape.out_pixels() / shape.batch};
  run(NormGradTask{extent, task.gradient, {}, out}, context);
  return {out};
}

// Drops pairs of outer taps that dilation puts past the image for every output. Says if there were.
bool drop_idle_taps(WindowShape& shape, Weights& weights) {
  const int64_t before = shape.taps();
  for (const auto& [axis, stride] : {std::pair{&shape.height, weights.row_stride},
                                     std::pair{&shape.width, weights.column_stride}}) {
    auto& [input, output, taps, step, padding, dilation] = *axis;
    while (dilation > 1 && taps > 2 && padding >= dilation && (output - 1) * step < padding &&
           (taps - 1) * dilation - padding >= input) {
      taps -= 2;
      padding -= dilation;
      if (taps == 1) dilation = 1;
      if (weights)
        weights.data = static_cast<char*>(weights.data) + stride * size_of(weights.dtype);
    }
  }
  return shape.taps() < before;
}

ConvProblem data_grad_of(WindowShape shape, Weights weights) {
  drop_idle_taps(shape, weights);
  return {shape, weights, true};
}

std::string name_of(const ConvPlan& plan) {
  const auto [scheme, format] = plan.algorithm;
  return (scheme           ? std::string("winograd ") + scheme->name
          : plan.is_narrow ? "narrow"
                           : "direct") +
         (format.arithmetic == Arithmetic::kPaired  ? " paired"
          : format.arithmetic == Arithmetic::kDot   ? " bf16"
          : format.arithmetic == Arithmetic::kFixed ? " int16"
                                                    : "");
}

}  // namespace

void run(const PackTask& task, Context& context) {
  const SpaceToDepth stem(task.shape);
  ConvProblem problem(stem.shape(), stem.weights(task.weights, context), false);
  problem.packed = true;
  const PackedTaps taps(problem);  // they come last
  const Machine machine = Machine::of(context);
  const ConvProblem original(task.shape, task.weights, false);
  SlidingFilter sliding = packed_for_sliding(original, machine);
  const int64_t size = for_each_packing(problem, sliding, machine, [](auto...) {});
  // Packing's own scratch memory may be allocated, and the result has to be the last allocation.
  std::vector<float> packed(size + taps.size());
  taps.pack(packed.data() + size, context);
  sliding.data = packed.data();
  sliding.pack(original.phase(0).filter, original, context);
  for_each_packing(problem, sliding, machine,
                   [&](Algorithm, const PackedFilter& filter, int64_t offset) {
                     filter.at(packed.data() + offset).pack(problem.phase(0).filter, context);
                   });
  std::copy(packed.begin(), packed.end(), context.allocate<float>(packed.size()));
}

void run(const ConvTask& task, Context& context) {
  if (ConvTask less = task; !task.packed && drop_idle_taps(less.shape, less.weights)) {
    return run(less, context);
  }
  if (suits_dots(task)) return run_dots(task, context);
  const SpaceToDepth stem(task.shape);
  ConvProblem problem(stem.shape(), task.packed ? Weights{} : stem.weights(task.weights, context),
                      false);
  problem.packed = bool(task.packed);
  const Machine machine = Machine::of(context);
  const PackedTaps taps(problem);
  ConvPlan plan = remembered<plan_conv>(problem, machine);
  const auto by_taps = taps.plan(machine, plan.cost);
  if (by_taps) plan = *by_taps;
  ConvProblem original(task.shape, task.weights, false);
  original.packed = problem.packed;
  const auto sliding = Sliding::output(original, machine, plan.cost);
  const float* packed = static_cast<const float*>(task.packed.data);
  if (packed) {
    int64_t planned = 0;
    const int64_t size = for_each_packing(problem, packed_for_sliding(original, machine), machine,
                                          [&](Algorithm algorithm, auto, int64_t offset) {
                                            if (algorithm.scheme == plan.algorithm.scheme)
                                              planned = offset;
                                          });
    check_size(task.packed, (size + taps.size()) * sizeof(float));
    if (!sliding) packed += by_taps ? size : planned;
  }
  const Operand input(task.shape.dtype, task.input, task.relu);
  const auto run_with = [&](const Epilogue& epilogue) {
    if (sliding) return sliding->run(input, epilogue, packed, context);
    run_planned(Convolution{problem, plan, stem.input(input, context), epilogue, packed}, context);
  };
  if (task.moments) {
    const MomentsEpilogue epilogue(context, sliding ? sliding->plan.splits : plan.splits, task);
    run_with(epilogue);
    epilogue.finish();
  } else {
    run_with(ActivationEpilogue(task));
  }
}

void run(const ConvGradTask& task, Context& context) {
  const Machine machine = Machine::of(context);
  const Operand original(task.shape.dtype, task.input, task.relu);
  const ConvProblem backward = data_grad_of(task.shape, task.weights);
  ConvPlan data_plan = task.input_grad ? remembered<plan_conv>(backward, machine) : ConvPlan{};
  const Operand gradient(task.shape.dtype, compacted(task, data_plan, context));
  const auto sliding =
      task.input_grad ? Sliding::output(backward, machine, data_plan.cost) : std::nullopt;
  const SpaceToDepth stem(task.shape);
  const auto sliding_weights =
      task.weight_grad ? sliding_weight_grad(task.shape, task.weight_grad, machine) : std::nullopt;
  std::optional<std::pair<ConvProblem, ConvPlan>> packed_weights;
  if (task.weight_grad && !sliding_weights) {
    packed_weights.emplace(
        weight_grad_of(stem.shape(), stem.room_for(task.weight_grad, context), machine));
  }
  // This changes the plans, so it comes before any memory is laid out.
  const bool is_shared =
      packed_weights && task.input_grad && !sliding &&
      share_a_pass(packed_weights->first, packed_weights->second, data_plan, machine);
  const GateEpilogue epilogue(context, sliding ? sliding->plan.splits : data_plan.splits, task);
  const Convolution data{backward, data_plan, gradient, epilogue};
  if (sliding_weights) sliding_weights->run(original, gradient, context);
  if (packed_weights) {
    const auto& [problem, plan] = *packed_weights;
    const Operand input = stem.input(original, context);
    const WeightGrad result(context, problem, plan);
    const Correlation weights = problem.transposed
                                    ? Correlation{problem, plan, gradient, input, result}
                                    : Correlation{problem, plan, input, gradient, result};
    is_shared ? run_direct(weights, data, context) : run_planned(weights, context);
    result.finish(context);
    stem.deliver(problem.weights, task.weight_grad);
  }
  if (!task.input_grad) return;
  if (sliding) {
    sliding->run(gradient, epilogue, nullptr, context);
  } else if (!is_shared) {
    data_plan.is_narrow ? run_narrow(data, context) : run_planned(data, context);
  }
  epilogue.finish();
}

void run(const PlansTask& task, Context& context) {
  const Machine machine = Machine::of(context);
  WindowShape less = task.shape;
  Weights none;
  drop_idle_taps(less, none);
  const ConvProblem forward(SpaceToDepth(less).shape(), {}, false), backward(less, {}, true);
  std::string name;
  const auto add = [&](const ConvPlan& plan, const std::optional<Sliding>& sliding) {
    name += (name.empty() ? "" : " + ") + (sliding ? sliding->name() : name_of(plan));
  };
  if (task.input_grad) {
    const ConvPlan plan = plan_conv(backward, machine);
    add(plan, Sliding::output(backward, machine, plan.cost));
  }
  if (task.weight_grad) {
    add(weight_grad_of(SpaceToDepth(task.shape).shape(), {}, machine).second,
        sliding_weight_grad(task.shape, {}, machine));
  }
  if (name.empty()) {
    const ConvPlan plan = plan_conv(forward, machine);
    add(plan, Sliding::output({less, {}, false}, machine, plan.cost));
  }
  *task.names = {name};
}

}  // namespace pykernels::cpu
