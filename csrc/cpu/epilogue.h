// What a convolution does with a finished tile of fp32 sums, while it is still in cache.
#pragma once

#include <array>

#include "cpu/lookahead.h"
#include "cpu/stages.h"

namespace pykernels::cpu {

struct Tile {
  const float* values;  // pixel i's channels start at values + i * pitch
  int64_t pitch;
  const int64_t* pixels;
  int64_t count;
  Range channels;
};

class Epilogue {
 public:
  virtual void store(const Tile& tile, Share share) const = 0;

  void foresee(Lookahead& lookahead, PixelRun run, Range channels) const {
    for (Tensor tensor : touched_) lookahead.add(tensor, dtype_, run, channels);
  }

  bool touches(Tensor tensor) const {
    return std::ranges::find(touched_, tensor.data, &Tensor::data) != touched_.end();
  }

 protected:
  Epilogue(DType dtype, std::array<Tensor, 4> touched) : dtype_(dtype), touched_(touched) {}
  ~Epilogue() = default;

  DType dtype_;
  std::array<Tensor, 4> touched_;
};

// Stores z and sums its moments.
class MomentsEpilogue final : public Epilogue {
 public:
  MomentsEpilogue(Context& context, int64_t splits, const ConvTask& task)
      : Epilogue(task.shape.dtype, {task.out}),
        task_(task),
        sums_(context, splits, task.shape.out_channels) {}

  void store(const Tile& tile, Share share) const override;
  void finish() const { sums_.finish(task_.moments); }

 private:
  const ConvTask& task_;
  MomentSums sums_;
};

// Normalises with known statistics, adds the residual and applies the ReLU.
class ActivationEpilogue final : public Epilogue {
 public:
  explicit ActivationEpilogue(const ConvTask& task)
      : Epilogue(task.shape.dtype, {task.residual, task.out}), task_(task) {}

  void store(const Tile& tile, Share share) const override;

 private:
  const ConvTask& task_;
};

// Takes the data gradient through its gate.
class GateEpilogue final : public Epilogue {
 public:
  GateEpilogue(Context& context, int64_t splits, const ConvGradTask& task)
      : Epilogue(task.shape.dtype,
                 {task.gate.addend, task.gate.source.x, task.gate.output, task.input_grad}),
        gate_(context, splits, task.shape.in_channels, task.gate, task.input_grad) {}

  void store(const Tile& tile, Share share) const override;
  void finish() const { gate_.finish(); }

 private:
  GateStage gate_;
};

}  // namespace pykernels::cpu
