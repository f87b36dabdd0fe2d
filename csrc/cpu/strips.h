// A strip is a run of vectors that share their per-channel coefficients, so one kernel body serves
// both layouts. It offers:
//   coefficient(row)   the row's values for the strip's lanes
//   each(body)         body(spot) for every vector; a spot loads from and stores to any tensor
//   each_batch(body)   body(count, each) for a few vectors at a time; each(on_first, on_rest)
//   first(tensor)      each lane's channel at the strip's first position
//   new_pixels()       how many pixels it has, if it is the first strip of their channels
//   keep(row, v)       stores the lanes at their channels of a row padded to whole vectors
//   add_to(row, sums)  adds the lanes into their channels of such a row
#pragma once

#include "cpu/lanes.h"
#include "cpu/parallel.h"
#include "cpu/vector.h"

namespace pykernels::cpu {

// More pixels would share coefficients further, but crowd into the same cache sets.
constexpr int kStripPixels = 16;
constexpr int kStripPositions = 1024;

template <class T, class Lanes, bool kPlanar, bool kPrefetches>
struct Spot {
  int64_t row, offset;  // the element is at row * stride + offset
  Lanes lanes;
  int index = 0;                            // within the strip
  int64_t ahead_row = 0, ahead_offset = 0;  // what is prefetched

  PYKERNELS_INLINE T* place(Tensor tensor) const {
    return static_cast<T*>(tensor.data) + row * tensor.stride + offset;
  }
  PYKERNELS_INLINE T* address(Tensor tensor) const {
    if (kPrefetches)
      __builtin_prefetch(static_cast<T*>(tensor.data) + ahead_row * tensor.stride + ahead_offset);
    return place(tensor);
  }
  PYKERNELS_INLINE Vec load(Tensor tensor) const { return cpu::load(address(tensor), lanes); }
  PYKERNELS_INLINE void store(Tensor tensor, Vec v) const { cpu::store(address(tensor), v, lanes); }

  // A spot that does not prefetch has had its lines fetched already.
  PYKERNELS_INLINE void store(Tensor tensor, Vec v, bool streams) const {
    kCanStream<T, Lanes>&& streams ? stream(place(tensor), v, lanes) : store(tensor, v);
  }

  // v, with `filler` in the lanes that would otherwise be summed into a real channel.
  PYKERNELS_INLINE Vec fill(Vec v, Vec filler) const {
    if constexpr (kPlanar && !std::is_same_v<Lanes, Full>) return blend_from(lanes, v, filler);
    return v;
  }
};

template <class Lanes>
struct ChannelLanes {
  int64_t channel;
  Lanes lanes;

  PYKERNELS_INLINE ChannelLanes(int64_t channel, Lanes lanes) : channel(channel), lanes(lanes) {}
  PYKERNELS_INLINE Vec coefficient(const float* row) const { return load(row + channel, lanes); }
  PYKERNELS_INLINE void keep(float* row, Vec v) const { store(row + channel, v); }

  PYKERNELS_INLINE void add_to(double* row, Wide sums) const {
    double *low = row + channel, *high = low + kLanes / 2;
    store_raw(low, load_raw<Doubles>(low) + sums.low);
    store_raw(high, load_raw<Doubles>(high) + sums.high);
  }
};

// Calls each_batch's body for the spots from `begin` to `end` of a strip.
template <class Strip, class Body>
PYKERNELS_INLINE void one_batch(const Strip& strip, int begin, int end, Body body) {
  body(end - begin, [&](auto on_first, auto on_rest) PYKERNELS_LAMBDA {
    on_first(strip.spot(begin));
#pragma GCC unroll 1
    for (int64_t i = begin + 1; i < end; ++i) on_rest(strip.spot(i));
  });
}

// Channels-last: a vector of channels at a few listed pixels, which a Lookahead has prefetched.
template <class T, class Lanes>
struct ChannelStrip : ChannelLanes<Lanes> {
  using ChannelLanes<Lanes>::channel, ChannelLanes<Lanes>::lanes;
  const int64_t* pixels;
  int count;

  PYKERNELS_INLINE Spot<T, Lanes, false, false> spot(int i) const {
    return {pixels[i], channel, lanes, i};
  }
  PYKERNELS_INLINE int new_pixels() const { return channel == 0 ? count : 0; }

  template <class Body>
  PYKERNELS_INLINE void each(Body body) const {
#pragma GCC unroll 1
    for (int i = 0; i < count; ++i) body(spot(i));
  }

  template <class Body>
  PYKERNELS_INLINE void each_batch(Body body) const {
    one_batch(*this, 0, count, body);
  }
};

// `channels` starts at a multiple of kLanes wherever strips are summed.
template <class T, class Body>
PYKERNELS_INLINE void for_each_strip(const int64_t* pixels, int count, Range channels, Body body) {
  for_each_vector(channels.size(), [&](int64_t offset, auto lanes) PYKERNELS_LAMBDA {
    body(ChannelStrip<T, decltype(lanes)>{{channels.begin + offset, lanes}, pixels, count});
  });
}

// Consecutive pixels as `count` rows of `fold` each. In a dense tensor, a row of several can be
// whole, aligned vectors whatever the number of channels.
struct PixelRows {
  int64_t first;
  int fold, count;

  // Hardware follows neither a strip nor many rows. Memory is fastest in address order, but that
  // needs dense tensors, and the next rows must fit in cache.
  enum Prefetch { kNextRowsInOrder, kStripBelow, kAlongRows } prefetch;
  bool is_from_memory;
};

// Channels-last: the vector at `offset` in each row of a run. Its lanes may wrap round, from the
// last channels of one pixel to the first of the next.
template <class T, class Lanes>
struct RunStrip {
  static constexpr int32_t kNoChannels[2 * kLanes] = {};

  PixelRows run;
  int64_t offset, channel;
  Lanes lanes;
  int64_t channels = INT64_MAX;
  const int32_t* wrapped_channels = kNoChannels;  // kLanes zeros, and then i % channels

  PYKERNELS_INLINE bool wraps() const {
    return std::is_same_v<Lanes, Full> && channel + kLanes > channels;
  }
  PYKERNELS_INLINE ChannelLanes<Lanes> unwrapped() const { return {channel, lanes}; }

  PYKERNELS_INLINE Vec coefficient(const float* row) const {
    if (!wraps()) return unwrapped().coefficient(row);
    const int left = channels - channel;
    const Vec start = load(row, Partial(std::min<int64_t>(channels, kLanes)));
    return blend_from(left, load(row + channel, left),
                      permute(start, load_raw<Ints>(wrapped_channels + kLanes - left)));
  }

  PYKERNELS_INLINE Spot<T, Lanes, false, true> spot(int64_t i) const {
    // If each step touches new lines, the fastest loop is a third slower from memory than this one,
    // which multiplies out its addresses and so spaces its prefetches.
    if (sizeof(T) * kLanes == kLine && run.is_from_memory) i = opaque(i);
    const bool in_order = run.prefetch == run.kNextRowsInOrder,
               along = run.prefetch == run.kAlongRows;
    const int64_t row = run.first + !along * run.count * run.fold, row_step = !in_order * run.fold;
    const int64_t start =
        offset * (1 + in_order * (run.count - 1)) + along * (8 * kLine / sizeof(T));
    return {run.first + i * run.fold,       offset, lanes, int(i), row + i * row_step,
            start + i * (in_order * kLanes)};
  }
  PYKERNELS_INLINE Vec first(Tensor tensor) const { return spot(0).load(tensor); }
  PYKERNELS_INLINE int new_pixels() const { return offset == 0 ? run.count * run.fold : 0; }

  template <class Body>
  PYKERNELS_INLINE void each(Body body) const {
#pragma GCC unroll 1
    for (int64_t i = 0; i < run.count; ++i) body(spot(i));
  }

  template <class Body>
  PYKERNELS_INLINE void each_batch(Body body) const {
    for (int first = 0; first < run.count; first += kStripPixels)
      one_batch(*this, first, std::min(first + kStripPixels, run.count), body);
  }

  // Not for a strip that wraps.
  PYKERNELS_INLINE void keep(float* row, Vec v) const { unwrapped().keep(row, v); }

  PYKERNELS_INLINE void add_to(double* row, Wide sums) const {
    if (!wraps()) return unwrapped().add_to(row, sums);
    double each[kLanes];
    std::memcpy(each, &sums, sizeof(each));
    const int left = channels - channel;
    for (int i = 0; i < kLanes; ++i)
      row[i < left ? channel + i : wrapped_channels[kLanes + i - left]] += each[i];
  }
};

// Planar: consecutive positions of one channel, in each of a few images.
template <class T>
struct PlaneStrip {
  int64_t image, channel, offset;
  int images, length;

  PYKERNELS_INLINE Vec coefficient(const float* row) const { return broadcast(row[channel]); }

  template <class Lanes>
  PYKERNELS_INLINE Spot<T, Lanes, true, true> spot(int64_t n, int64_t i, Lanes lanes) const {
    return {image + n, offset + i, lanes,
            0,         image + n,  offset + i + 32 * kLine / int64_t{sizeof(T)}};
  }
  PYKERNELS_INLINE Vec first(Tensor tensor) const {
    return broadcast(spot(0, 0, 1).load(tensor)[0]);
  }
  PYKERNELS_INLINE int new_pixels() const { return channel == 0 ? images * length : 0; }

  template <class Body>
  PYKERNELS_INLINE void each(Body body) const {
    const int whole = length / kLanes * kLanes;
    for (int64_t n = 0; n < images; ++n) {
#pragma GCC unroll 1
      for (int64_t i = 0; i < whole; i += kLanes) body(spot(n, i, Full{}));
      if (whole < length) body(spot(n, whole, length - whole));
    }
  }

  // Batches go along a plane or across the images, whichever is longer.
  template <class Body>
  PYKERNELS_INLINE void each_batch(Body body) const {
    const auto batch = [&](int n, int i, bool along, int count, auto lanes) PYKERNELS_LAMBDA {
      body(count, [&](auto on_first, auto on_rest) PYKERNELS_LAMBDA {
        on_first(spot(n, i, lanes));
#pragma GCC unroll 1
        for (int64_t k = 1; k < count; ++k)
          on_rest(spot(n + k * !along, i + k * along * kLanes, lanes));
      });
    };
    const int vectors = length / kLanes;
    const bool along = vectors > images;
    for (int line = 0; line < (along ? images : vectors); ++line) {
      const int size = along ? vectors : images;
      for (int first = 0; first < size; first += kStripPixels) {
        batch(along ? line : first, (along ? first : line) * kLanes, along,
              std::min(size - first, kStripPixels), Full{});
      }
    }
    if (length % kLanes) batch(0, vectors * kLanes, false, images, Partial(length % kLanes));
  }

  PYKERNELS_INLINE void keep(float* row, Vec v) const { row[channel] = v[0]; }

  PYKERNELS_INLINE void add_to(double* row, Wide sums) const {
    row[channel] += sum_of(sums.low + sums.high);
  }
};

// The part of a reduction that a strip belongs to.
struct Share {
  int64_t split;
  bool opens;  // no earlier strip of the split covered these channels
};

}  // namespace pykernels::cpu
