// A pass over whole tensors, strip by strip. Jobs are (split of the pixels) x (part of the
// channels).
#pragma once

#include "cpu/strips.h"

namespace pykernels::cpu {

// Then storing a gradient past the caches saves reading it first, and costs its next reader little.
bool outgrows_l2(int64_t elements, DType dtype, const Context& context);

class Pass {
 public:
  // `tensors` are those that the body touches.
  Pass(const Extent& extent, const Context& context, std::initializer_list<Tensor> tensors);

  // Calls body(strip, share) for strips that cover every element once.
  template <class Body>
  void run(Context& context, const Body& body) const {
    with_type(extent_.dtype, [&]<class T>(T) {
      run_blocks(context, extent_.planar ? walk_planes<T, Body> : walk_pixels<T, Body>, &body);
    });
  }

  int64_t splits;
  bool is_large;  // see outgrows_l2()
  // Inference uses the same memory over and over, so an activation is stored past the caches only
  // if the pass's tensors together outgrow L3.
  bool is_past_l3;

 private:
  // Channels-last, a block is a strip's pixels, `fold` to a row. Planar, it is a strip's images, or
  // a part of one.
  struct Block {
    Range pixels, channels;
    int fold;
    Share share;
  };
  using Walk = void (*)(const Pass&, const Block&, const void* body);

  void run_blocks(Context& context, Walk walk, const void* body) const;
  template <class Visit>
  void for_each_pixel_block(Range pixels, Range channels, int64_t split, Visit visit) const;
  template <class Visit>
  void for_each_plane_block(Range pixels, Range channels, int64_t split, Visit visit) const;

  template <class T, class Body>
  static void walk_pixels(const Pass& pass, const Block& block, const void* given) {
    const Body body = *static_cast<const Body*>(given);
    const auto [pixels, channels, fold, share] = block;
    const PixelRows run{pixels.begin, fold, int(pixels.size()) / fold, pass.prefetch_,
                        pass.is_large};
    const int64_t width = channels.size() * fold, whole = width / kLanes * kLanes;
    const int64_t all = pass.extent_.channels, advance = kLanes % all ? kLanes % all : all;
    int64_t channel = channels.begin;
    for (int64_t i = 0; i < whole; i += kLanes) {
      const int64_t offset = channels.begin + i;
      body(RunStrip<T, Full>{run, offset, channel, {}, all, pass.wrapped_channels_}, share);
      if ((channel += advance) >= all) channel -= all;
    }
    if (whole < width) body(RunStrip<T, Partial>{run, channel, channel, int(width - whole)}, share);
  }

  template <class T, class Body>
  static void walk_planes(const Pass& pass, const Block& block, const void* given) {
    const Body body = *static_cast<const Body*>(given);
    const auto [pixels, channels, _, share] = block;
    const int64_t plane = pass.extent_.plane, image = pixels.begin / plane;
    const int images = ceil_div(pixels.size(), plane);
    const int64_t begin = pixels.begin % plane, end = begin + pixels.size() / images;
    for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
      // A long plane's first strip ends with a vector of the tensor, so that the others are
      // aligned.
      const int64_t start = (image * pass.extent_.channels + channel) * plane;
      const int64_t past = end - begin > kStripPositions ? (start + begin) % kLanes : 0;
      for (int64_t first = begin, next = past ? begin + kLanes - past : begin + kStripPositions;
           first < end; first = next, next += kStripPositions) {
        const int length = std::min(next, end) - first;
        body(PlaneStrip<T>{image, channel, channel * plane + first, images, length},
             Share{share.split, share.opens && first == begin});
      }
    }
  }

  Extent extent_;
  int64_t parts_, part_unit_, split_unit_;
  int64_t rows_;  // of a strip: rows of pixels, or images
  PixelRows::Prefetch prefetch_{};
  int fold_ = 1;
  int32_t wrapped_channels_[2 * kLanes];
};

}  // namespace pykernels::cpu
