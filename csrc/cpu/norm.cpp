// Batch norm with no convolution to hide in: each task is one pass over its tensors, in either
// layout. A thread owns a range of pixels (see Pass).
#include "common/channel_math.h"
#include "cpu/kernels.h"
#include "cpu/parameter.h"
#include "cpu/pass.h"
#include "cpu/stages.h"

namespace pykernels::cpu {

void run(const MomentsTask& task, Context& context) {
  const Pass pass(task.extent, context, {task.x});
  const MomentSums sums(context, pass.splits, task.extent.channels);
  pass.run(context, [x = task.x, sums](auto strip, Share share) PYKERNELS_LAMBDA {
    sums.add(strip, share, share.opens ? strip.first(x) : Vec{},
             [&](auto spot) PYKERNELS_LAMBDA { return spot.load(x); });
  });
  sums.finish(task.moments);
}

void run(const AffineTask& task, Context&) {
  const int64_t batches = task.batches ? (*task.batches)++ : 0;
  for_each_channel(task.channels,
                   {task.weight, task.bias, task.conv_bias, task.running_mean, task.running_var},
                   [&]<class Access>(Access, int64_t c) { affine_step<Access>(task, c, batches); });
}

void run(const AffineGradTask& task, Context&) {
  for_each_channel(task.channels, {task.weight_grad, task.bias_grad, task.conv_bias_grad},
                   [&]<class Access>(Access, int64_t c) { affine_grad_step<Access>(task, c); });
}

void run(const ActivateTask& task, Context& context) {
  const Pass pass(task.extent, context, {task.input.x, task.residual.x, task.out});
  const bool streams = pass.is_past_l3;
  const float least = floor_of(task.relu);
  with_constant<false>(bool(task.residual.x), [&](auto adds) {
    pass.run(context, [=](auto strip, Share) PYKERNELS_LAMBDA {
      const Affine affine(strip, task.input.affine);
      const Affine residual_affine(strip, adds ? task.residual.affine : Table{});
      strip.each([&](auto spot) PYKERNELS_LAMBDA {
        Vec y = affine(spot.load(task.input.x));
        if (adds) y += residual_affine(spot.load(task.residual.x));
        spot.store(task.out, at_least(broadcast(least), y), streams);
      });
    });
  });
}

void run(const GateTask& task, Context& context) {
  const Pass pass(task.extent, context,
                  {task.grad, task.gate.addend, task.gate.source.x, task.gate.output, task.out});
  const GateStage gate(context, pass.splits, task.extent.channels, task.gate, task.out,
                       pass.is_large);
  using enum GateStage::Part;
  constexpr int kPlain = GateStage::kPlain;
  gate.with_parts<kSource, kSource | kRelu, kPlain, kPlain | kOutput>([&](auto parts) {
    pass.run(context, [grad = task.grad, gate, parts](auto strip, Share share) PYKERNELS_LAMBDA {
      gate.store(parts, strip, share, [&](auto spot) PYKERNELS_LAMBDA { return spot.load(grad); });
    });
  });
  gate.finish();
}

void run(const NormGradTask& task, Context& context) {
  const Pass pass(task.extent, context, {task.gradient.grad, task.gradient.z, task.out});
  const bool streams = pass.is_large;
  enum { kScaled, kThroughNorm, kThroughRelu };
  const int steps = task.relu_affine ? kThroughRelu : task.gradient.z ? kThroughNorm : kScaled;
  with_constant<kThroughNorm, kThroughRelu>(steps, [&](auto steps) {
    pass.run(context, [=](auto strip, Share) PYKERNELS_LAMBDA {
      const Slopes slopes(strip, task.gradient.slopes);
      const Affine affine(strip, steps == kThroughRelu ? task.relu_affine : Table{});
      strip.each([&](auto spot) PYKERNELS_LAMBDA {
        Vec grad = spot.load(task.gradient.grad);
        if (steps == kScaled) return spot.store(task.out, slopes(grad), streams);
        const Vec z = spot.load(task.gradient.z);
        if (steps == kThroughRelu) grad = through_relu(grad, affine(z));
        spot.store(task.out, slopes(grad, z), streams);
      });
    });
  });
}

}  // namespace pykernels::cpu
