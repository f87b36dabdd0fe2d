// A batch norm's normalisation and an activation function other than ReLU, in one pass each way.
#include "common/nonlinearity.h"
#include "cpu/kernels.h"
#include "cpu/pass.h"
#include "cpu/stages.h"

namespace pykernels::cpu {
namespace {

struct Math {
  // exp(-y) is 2^n * exp(r), with r within half of log 2, where Taylor's series soon ends.
  static PYKERNELS_INLINE Vec sigmoid(Vec y) {
    constexpr float kRounder = 0x1.8p23f, kLog2High = 0x1.62e4p-1f, kLog2Low = 0x1.7f7d1cp-20f;
    // At the top, n is 128 and the power is infinite.
    const Vec x = at_least(broadcast(-87.f), -at_least(broadcast(-89.f), y));
    const Vec shifted = x * 0x1.715476p0f + kRounder, n = shifted - kRounder;
    const Vec r = (x - n * kLog2High) - n * kLog2Low;
    const Vec square = r * r;  // terms go in pairs, since the chain's length sets the speed
    const Vec last = (r * (1.f / 120) + 1.f / 24) + square * (1.f / 720);
    const Vec series = (1.f + r) + square * ((r * (1.f / 6) + 0.5f) + square * last);
    const Vec power = (Vec)(((Words)shifted + 127) << 23);
    return 1.f / (1.f + series * power);
  }
};

}  // namespace

void run(const NonlinearTask& task, Context& context) {
  const Pass pass(task.extent, context, {task.input.x, task.out});
  with_kind(task.function, [&](auto kind) {
    pass.run(context, [task, streams = pass.is_past_l3](auto strip, Share) PYKERNELS_LAMBDA {
      const Affine affine(strip, task.input.affine);
      strip.each([&](auto spot) PYKERNELS_LAMBDA {
        const Vec y = affine(spot.load(task.input.x));
        spot.store(task.out, value_at<decltype(kind)::value, Math>(task.function, y), streams);
      });
    });
  });
}

void run(const NonlinearGradTask& task, Context& context) {
  const Pass pass(task.extent, context, {task.grad, task.gate.source.x, task.out});
  const GateStage gate(context, pass.splits, task.extent.channels, task.gate, task.out,
                       pass.is_large);
  with_kind(task.function, [&](auto kind) {
    pass.run(context, [task, gate](auto strip, Share share) PYKERNELS_LAMBDA {
      const Affine affine(strip, task.gate.source.affine);
      gate.store(
          GateStage::kSource | GateStage::kOut, strip, share, [&](auto spot) PYKERNELS_LAMBDA {
            const Vec y = affine(spot.load(task.gate.source.x));
            return grad_at<decltype(kind)::value, Math>(task.function, y, spot.load(task.grad));
          });
    });
  });
  gate.finish();
}

}  // namespace pykernels::cpu
