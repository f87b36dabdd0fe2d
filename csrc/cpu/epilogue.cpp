#include "cpu/epilogue.h"

#include "cpu/machine.h"
#include "cpu/product_math.h"

namespace pykernels::cpu {
namespace {

template <class Body>
PYKERNELS_INLINE void with_fastest_type(DType dtype, Body body) {
#if defined(__AVX512F__)
  if (Machine::local().has_dot_for(dtype)) return body(NativeBFloat16{});
#endif
  with_type(dtype, body);
}

// Calls body(T{}, strip, share, value), where value(i) is the tile at the strip's i-th pixel.
template <class Body>
PYKERNELS_INLINE void for_each_tile_strip(DType dtype, const Tile tile, Share share, Body body) {
  with_fastest_type(dtype, [&]<class T>(T) PYKERNELS_LAMBDA {
    for (int64_t done = 0; done < tile.count; done += kStripPixels, share.opens = false) {
      const int count = std::min<int64_t>(kStripPixels, tile.count - done);
      for_each_strip<T>(tile.pixels + done, count, tile.channels, [&](auto strip) PYKERNELS_LAMBDA {
        const float* values = tile.values + done * tile.pitch + strip.channel - tile.channels.begin;
        body(T{}, strip, share,
             [&](int i) PYKERNELS_LAMBDA { return load(values + i * tile.pitch); });
      });
    }
  });
}

}  // namespace

void MomentsEpilogue::store(const Tile& tile, Share share) const {
  const auto body = [out = task_.out, sums = sums_]<class T>(T, auto strip, Share share,
                                                             auto value) PYKERNELS_LAMBDA {
    sums.add(strip, share, rounded<T>(value(0)), [&](auto spot) PYKERNELS_LAMBDA {
      const Vec z = value(spot.index);
      spot.store(out, z);
      return rounded<T>(z);
    });
  };
  for_each_tile_strip(dtype_, tile, share, body);
}

void ActivationEpilogue::store(const Tile& tile, Share share) const {
  const auto body = [task = task_](auto, auto strip, Share, auto value) PYKERNELS_LAMBDA {
    const Affine affine(strip, task.out_affine);
    strip.each([&](auto spot) PYKERNELS_LAMBDA {
      Vec y = affine(value(spot.index));
      if (task.residual) y += spot.load(task.residual);
      spot.store(task.out, task.out_relu ? relu(y) : y);
    });
  };
  for_each_tile_strip(dtype_, tile, share, body);
}

void GateEpilogue::store(const Tile& tile, Share share) const {
  gate_.with_parts([&](auto parts) {
    const auto body = [gate = gate_, parts](auto, auto strip, Share share,
                                            auto value) PYKERNELS_LAMBDA {
      gate.store(parts, strip, share,
                 [&](auto spot) PYKERNELS_LAMBDA { return value(spot.index); });
    };
    for_each_tile_strip(dtype_, tile, share, body);
  });
}

}  // namespace pykernels::cpu
