// The pieces of batch norm that run inside other kernels' loads and stores, each on one strip.
// Standalone batch norm, pools and convolutions are all put together from these.
#pragma once

#include "cpu/strips.h"

namespace pykernels::cpu {

// An affine table at a strip's lanes. Without a table it is the identity.
struct Affine {
  Vec center{}, scale = broadcast(1), shift = broadcast(-0.f);

  template <class Strip>
  PYKERNELS_INLINE Affine(const Strip& strip, Table table) {
    if (!table) return;
    center = strip.coefficient(table[kCenter]);
    scale = strip.coefficient(table[kScale]);
    shift = strip.coefficient(table[kShift]);
  }

  PYKERNELS_INLINE Vec operator()(Vec x) const { return (x - center) * scale + shift; }
};

// A slopes table at a strip's lanes: see Gradient in tasks.h.
struct Slopes {
  Vec pivot, slope, offset, gain;

  template <class Strip>
  PYKERNELS_INLINE Slopes(const Strip& strip, Table table)
      : pivot(strip.coefficient(table[kPivot])),
        slope(strip.coefficient(table[kSlope])),
        offset(strip.coefficient(table[kOffset])),
        gain(strip.coefficient(table[kGain])) {}

  PYKERNELS_INLINE Vec operator()(Vec grad) const { return grad * gain; }
  PYKERNELS_INLINE Vec operator()(Vec grad, Vec z) const {
    return grad * gain + ((z - pivot) * slope + offset);
  }
};

// For at_least(), so that an optional ReLU needs no branch.
constexpr float floor_of(bool relu) { return relu ? 0.f : -__builtin_inff(); }

PYKERNELS_INLINE Vec through_relu(Vec grad, Vec y) { return y <= 0.f ? Vec{} : grad; }

// A few rows of doubles for each split, zero at first. A row has an entry for each channel.
class Sums {
 public:
  Sums(Context& context, int64_t splits, int rows, int64_t channels);

 protected:
  double* row(int64_t split, int which) const {
    return data_ + split * split_pitch_ + which * pitch_;
  }

  // Calls body(channels) for parts of the channels, on several threads if there are many sums.
  template <class Body>
  void for_each_part(Body body) const;

  Context* context_;
  int64_t splits_, channels_, pitch_, split_pitch_;
  double* data_;
};

// Sums of the distance from a pivot and of its square. A split's pivot is its first value, so
// nothing cancels however large the mean is, and a constant channel is exact.
class MomentSums : Sums {
 public:
  MomentSums(Context& context, int64_t splits, int64_t channels)
      : Sums(context, splits, kRows, channels) {}

  // value(spot) gives the strip's values; `first` is the first of them.
  template <class Strip, class Value>
  PYKERNELS_INLINE void add(const Strip& strip, Share share, Vec first, Value value) const {
    float* pivots = reinterpret_cast<float*>(row(share.split, kPivots));
    if (share.opens) strip.keep(pivots, first);
    if (const int pixels = strip.new_pixels()) *row(share.split, kCount) += pixels;
    const Vec pivot = strip.coefficient(pivots);
    // A few values at a time are summed in fp32 around the first of them, and then moved over.
    const Wide wide_pivot = to_wide(pivot);
    Wide sum{}, squares{};
    strip.each_batch([&](int count, auto each) PYKERNELS_LAMBDA {
      Vec center{}, near_sum{}, near_squares{};
      each([&](auto spot) PYKERNELS_LAMBDA { center = spot.fill(value(spot), pivot); },
           [&](auto spot) PYKERNELS_LAMBDA {
             const Vec distance = spot.fill(value(spot), pivot) - center;
             near_sum += distance;
             near_squares += distance * distance;
           });
      const Wide c = to_wide(center), s = to_wide(near_sum), q = to_wide(near_squares);
      for (const auto half : {&Wide::low, &Wide::high}) {
        const Doubles gap = c.*half - wide_pivot.*half, moved = s.*half + double(count) * gap;
        sum.*half += moved;
        squares.*half += q.*half + gap * (s.*half + moved);
      }
    });
    strip.add_to(row(share.split, kSum), sum);
    strip.add_to(row(share.split, kSquares), squares);
  }

  void finish(Table moments) const;

 private:
  enum Row { kSum, kSquares, kPivots /* floats */, kCount /* one entry */, kRows };
};

// See Gate in tasks.h.
class GateStage : Sums {
 public:
  GateStage(Context& context, int64_t splits, int64_t channels, const Gate& gate, Tensor out,
            bool streams = false);

  enum Part { kAddend = 1, kSource = 2, kOutput = 4, kRelu = 8, kAccumulate = 16, kOut = 32 };

  // Those that are switched on.
  int parts() const {
    return bool(gate_.addend) * kAddend | bool(gate_.source.x) * kSource |
           bool(gate_.output) * kOutput | gate_.relu * kRelu | gate_.accumulate * kAccumulate |
           bool(out_) * kOut;
  }

  static constexpr int kPlain = kSource | kRelu | kOut;

  // Calls body(parts), with a constant for the usual ones: by default, the gates inside a block.
  template <int kFirst = kPlain, int kSecond = kPlain | kAccumulate, int... kOthers, class Body>
  PYKERNELS_INLINE void with_parts(Body body) const {
    with_constant<kFirst, kSecond, kOthers...>(parts(), body);
  }

  // value(spot) gives the incoming gradient.
  template <class Parts, class Strip, class Value>
  PYKERNELS_INLINE void store(Parts parts, const Strip& strip, Share share, Value value) const {
    const Tensor addend = gate_.addend, source = gate_.source.x, output = gate_.output, out = out_;
    const Affine affine(strip, gate_.source.affine);
    Vec sum{}, products{}, earlier{};  // products take turns, or each would wait for the last
    strip.each([&](auto spot) PYKERNELS_LAMBDA {
      Vec g = value(spot);
      if (parts & kAddend) g += spot.load(addend);
      const Vec x = parts & kSource ? spot.load(source) : Vec{};
      if (parts & kRelu) g = through_relu(g, parts & kOutput ? spot.load(output) : affine(x));
      sum += g;
      products = std::exchange(earlier, products + g * (x - affine.center));
      if (parts & kAccumulate) g = g * affine.scale + spot.load(out);
      if (parts & kOut) spot.store(out, g, streams_ && !(parts & kAccumulate));
    });
    if (!gate_.affine_grad) return;
    strip.add_to(row(share.split, kSum), to_wide(sum));
    strip.add_to(row(share.split, kProducts), to_wide(products + earlier));
  }

  void finish() const;

 private:
  enum Row { kSum, kProducts, kRows };

  Gate gate_;
  Tensor out_;
  bool streams_;
};

}  // namespace pykernels::cpu
