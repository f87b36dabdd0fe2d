// The operands of a product, packed in the order and the form in which it reads them.
//
// The depth is cut into slices, and a slice into units. A unit is a header and then its values:
//   by rows:    kTileRows rows,   [vector along the depth][row][lane]
//   by columns: kLanes columns,   [position in the depth][lane]
// What a unit lacks of its columns or of a vector's depth is zero. Missing rows repeat the last.
#pragma once

#include "cpu/parallel.h"
#include "cpu/vector.h"

namespace pykernels::cpu {

constexpr int kTileRows = kLanes == 16 ? 8 : 4;

// gemm.cpp explains the last three, which exist for AVX-512 only.
enum class Arithmetic {
  kPlain,
  kPaired,  // fp32, with 11 multiplications for 16 products
  kDot,     // bf16, two neighbours along the depth in each lane
  kFixed,   // int16, two in each lane and paired, with twice the rate of kPaired
};

// Calls body(constant) with the arithmetic as a constant.
template <class Body>
PYKERNELS_INLINE void with_arithmetic([[maybe_unused]] Arithmetic arithmetic, Body body) {
  using enum Arithmetic;
#if defined(__AVX512F__)
  if (arithmetic == kPaired) return body(std::integral_constant<Arithmetic, kPaired>{});
  if (arithmetic == kDot) return body(std::integral_constant<Arithmetic, kDot>{});
  if (arithmetic == kFixed) return body(std::integral_constant<Arithmetic, kFixed>{});
#endif
  body(std::integral_constant<Arithmetic, kPlain>{});
}

struct Format {
  Arithmetic arithmetic = Arithmetic::kPlain;
  // Of a slice, which stays in L1. Summing each from zero also keeps rounding errors small.
  int64_t deepest = 256;
  // A product with pairs is done again plainly if its results fall below this: in fp32 a share of
  // their usual size, and in fixed point a multiple of the norms, whose rounding errs by about 0.4.
  float least = 0;
  // Fixed point by columns gets noise before it is rounded. In a sum over pixels, a value that
  // keeps recurring would otherwise err the same way each time.
  bool dithers = false;

  constexpr int64_t values_per_step() const {
    return arithmetic == Arithmetic::kDot || arithmetic == Arithmetic::kFixed ? 2 : 1;
  }
  constexpr bool has_pairs() const {
    return arithmetic == Arithmetic::kPaired || arithmetic == Arithmetic::kFixed;
  }
};

// Only arithmetic with pairs fills the header. Each of its vectors has a lane for a row or a
// column.
enum HeaderField {
  kUnscale = 0,  // by which the values were divided; for fp32 a power of two, to a norm of about 1
  kBias = kLanes,       // what cancels the products of neighbours
  kLeast = 2 * kLanes,  // the smallest result that can be trusted; NaN if none can
  kHeader = 3 * kLanes
};

// Of each 16 positions, five triples begin with a pair. Their signs alternate, so that the products
// of neighbours do not pile up where all values are positive.
constexpr int kTriples = 5;
constexpr bool pair_is_negated(int triple) { return triple % 2; }

struct Factor {
  Format format;
  bool by_rows;
  int64_t count, depth;  // the count is of rows or of columns
  int64_t slice_depth, unit_pitch, slice_pitch;
  float* data = nullptr;
  // In fixed point the values stay as they are, for tiles that have to be done again, and
  // pack_in_place() writes their integers into a twin. Unless it is moved, that follows them.
  int64_t twin_unit_pitch = 0, twin_slice_pitch = 0;
  float* twin = nullptr;

  static Factor rows(Format format, int64_t count, int64_t depth) {
    return {format, true, count, depth};
  }
  static Factor columns(Format format, int64_t count, int64_t depth) {
    return {format, false, count, depth};
  }

  int64_t unit_size() const { return by_rows ? kTileRows : kLanes; }
  int64_t slices() const { return (depth + slice_depth - 1) / slice_depth; }
  Range slice_range(int64_t slice) const { return Range{0, depth}.block(slice, slice_depth); }
  int64_t size() const { return values_size() + twin_size(); }  // in floats
  int64_t values_size() const { return slices() * slice_pitch; }
  int64_t twin_size() const { return slices() * twin_slice_pitch; }
  float* unit(int64_t slice, int64_t index) const {
    return data + slice * slice_pitch + index * unit_pitch;
  }

  Factor at(const float* place) const {
    Factor result = *this;
    result.data = const_cast<float*>(place);
    result.twin = result.data + values_size();
    return result;
  }

  Factor moved(int64_t floats, int64_t twin_floats) const {
    Factor result = *this;
    result.data += floats, result.twin += twin_floats;
    return result;
  }

  Factor as_multiplied() const {
    if (format.arithmetic != Arithmetic::kFixed) return *this;
    Factor result = *this;
    result.data = twin, result.unit_pitch = twin_unit_pitch, result.slice_pitch = twin_slice_pitch;
    return result;
  }

  // Some of the rows or columns, from the start of a unit.
  Factor part(Range range) const {
    const int64_t index = by_rows ? range.begin / kTileRows : range.begin / kLanes;
    Factor result = moved(index * unit_pitch, index * twin_unit_pitch);
    result.count = range.size();
    return result;
  }

  // Some of the depth of a factor by columns of one slice, from an even position. What is packed
  // into it is left for pack_in_place().
  Factor raw_part(Range range) const {
    Factor result = *this;
    if (format.has_pairs()) result.format = {};
    result.data += range.begin * kLanes / result.format.values_per_step();
    result.depth = range.size();
    return result;
  }

  Factor slice(int64_t index) const {
    Factor result = moved(index * slice_pitch, index * twin_slice_pitch);
    result.depth = slice_range(index).size();
    return result;
  }

 private:
  Factor(Format format, bool by_rows, int64_t count, int64_t depth)
      : format(format), by_rows(by_rows), count(count), depth(depth) {
    const int64_t even = depth <= format.deepest ? std::max<int64_t>(depth, 1)
                                                 : ceil_div(depth, ceil_div(depth, format.deepest));
    const int64_t steps = round_up(format.values_per_step() == 2 ? (even + 1) / 2 : even, kLanes);
    const int64_t units = by_rows ? ceil_div(count, kTileRows) : ceil_div(count, kLanes);
    slice_depth = steps * format.values_per_step();
    unit_pitch = kHeader + steps * unit_size();
    if (format.arithmetic == Arithmetic::kFixed) {
      twin_unit_pitch = std::exchange(unit_pitch, kHeader + slice_depth * unit_size());
    }
    slice_pitch = unit_pitch * units, twin_slice_pitch = twin_unit_pitch * units;
  }
};

// A matrix to pack from. It is read in whole vectors, so up to one past the end of each run.
struct Matrix {
  const float* data;
  int64_t pitch;                  // from row to row,
  const int64_t* rows = nullptr;  // unless each has its offset here
  // A row may lie in several runs of this length: that is how windows need no im2col of their own.
  int64_t run = INT64_MAX, run_pitch = 0;
};

// The matrix has the factor's rows, or for a factor by columns, a row for each position in depth.
void pack(const Matrix& matrix, const Factor& factor);

// Completes a factor whose fp32 values were written straight into their places.
void pack_in_place(const Factor& factor);
void round_to_integers(const Factor& factor);  // which is how, in fixed point

// Does that in fp32 for one unit after another. They are all complete once it is destroyed.
class Balancer {
 public:
  explicit Balancer(const Factor& factor)
      : is_needed_(factor.format.arithmetic == Arithmetic::kPaired),
        by_rows_(factor.by_rows),
        least_share_(factor.format.least) {}
  ~Balancer() { add(nullptr, 0); }

  void add(float* unit, int64_t depth) {
    if (is_needed_) balance(unit, depth);
  }

 private:
  void balance(float* unit, int64_t depth);

  bool is_needed_, by_rows_;
  float least_share_;
  float *waiting_ = nullptr, *waiting_end_ = nullptr;  // values that are measured but not scaled
  alignas(Vec) float scales_[kLanes] = {};
};

}  // namespace pykernels::cpu
