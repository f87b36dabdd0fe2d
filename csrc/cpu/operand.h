// A convolution's prologue: what it reads, computed as it is loaded.
#pragma once

#include "cpu/factor.h"
#include "cpu/lookahead.h"
#include "cpu/stages.h"

namespace pykernels::cpu {

// The pixel under each tap of some windows, or -1 for padding. Each tap's list is filled up to
// whole tiles of rows with its last pixel.
struct PixelTable {
  const int64_t* data;
  int64_t tap_pitch;
};

class Operand {
 public:
  Operand(DType dtype, const Normalized& input, bool relu)
      : dtype_(dtype), x_(input.x), affine_(input.affine), relu_(relu) {}
  Operand(DType dtype, const Gradient& gradient)
      : dtype_(dtype), x_(gradient.grad), z_(gradient.z), slopes_(gradient.slopes) {}

  // A row of the matrix that is packed has these channels of each tap. With more than one tap, they
  // must be whole vectors.
  void pack(PixelTable table, Range channels, const Factor& factor) const;

  // The pixels go end to end. Up to a vector after the last is spoiled.
  void read(PixelRun run, Range channels, float* out) const;

  // Calls body(T{}, reader). reader(channel, lanes) gives the function from a pixel to that vector.
  template <class Body>
  PYKERNELS_INLINE void visit(Body body) const {
    const Operand self = *this;  // a copy that stores cannot alias
    with_type(dtype_, [&]<class T>(T) PYKERNELS_LAMBDA {
      const auto loader = [](Tensor tensor, int64_t channel, auto lanes) PYKERNELS_LAMBDA {
        return [=, data = static_cast<const T*>(tensor.data) + channel](int64_t pixel)
                   PYKERNELS_LAMBDA { return load(data + pixel * tensor.stride, lanes); };
      };
      if (self.is_copied()) {
        body(T{}, [=](int64_t channel, auto lanes)
                      PYKERNELS_LAMBDA { return loader(self.x_, channel, lanes); });
      } else if (self.z_) {
        body(T{}, [=](int64_t channel, auto lanes) PYKERNELS_LAMBDA {
          return [slopes = Slopes(ChannelLanes{channel, lanes}, self.slopes_),
                  grad = loader(self.x_, channel, lanes), z = loader(self.z_, channel, lanes)](
                     int64_t pixel) PYKERNELS_LAMBDA { return slopes(grad(pixel), z(pixel)); };
        });
      } else {
        const Vec floor = broadcast(floor_of(self.relu_));
        body(T{}, [=](int64_t channel, auto lanes) PYKERNELS_LAMBDA {
          auto affine = Affine(ChannelLanes{channel, lanes}, self.affine_);
          if (self.slopes_) affine.scale = load(self.slopes_[kGain] + channel, lanes);
          return [=, x = loader(self.x_, channel, lanes)](int64_t pixel)
                     PYKERNELS_LAMBDA { return at_least(floor, affine(x(pixel))); };
        });
      }
    });
  }

  Tensor tensor() const { return x_; }

  // The tensor, if it has that type and is read as it is.
  Tensor unchanged(DType dtype) const { return is_copied() && dtype == dtype_ ? x_ : Tensor{}; }

  void foresee(Lookahead& lookahead, PixelRun run, Range channels) const {
    for (Tensor tensor : {x_, z_}) lookahead.add(tensor, dtype_, run, channels);
  }

 private:
  bool is_copied() const { return !affine_ && !slopes_ && !relu_; }

  DType dtype_;
  Tensor x_, z_;
  Table affine_, slopes_;
  bool relu_ = false;
};

}  // namespace pykernels::cpu
