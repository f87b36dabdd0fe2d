// A stem, with a large filter at a stride of 2 on a few channels, as a convolution without a
// stride. Each square of 2x2 pixels, or of taps, becomes one with four times the channels.
// Winograd's algorithm then applies, and its transforms have lanes to fill.
#pragma once

#include "cpu/operand.h"

namespace pykernels::cpu {

class SpaceToDepth {
 public:
  // Where that does not pay, everything stays as it is. No image's size has a say.
  explicit SpaceToDepth(const WindowShape& shape);

  const WindowShape& shape() const { return shape_; }

  Operand input(const Operand& input, Context& context) const;
  Weights weights(const Weights& weights, Context& context) const;

  // Where to compute a weight gradient, and then moves it from there to its destination.
  Weights room_for(const Weights& destination, Context& context) const;
  void deliver(const Weights& computed, const Weights& destination) const;

 private:
  template <class Body>
  void for_each_tap(const Weights& own, const Weights& original, Body body) const;
  void read_row(const Operand& input, int64_t image, int64_t row, float* out) const;

  WindowShape original_, shape_;
  bool applies_;
};

}  // namespace pykernels::cpu
