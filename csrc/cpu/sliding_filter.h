// A filter as a sliding convolution reads it: [group][slice of the channels][vector][step][lane].
//
// A step is a few words of one tap's channels, and a word is one fp32 or two bf16. A vector holds
// those words for each of kLanes / words columns, so that a few columns still fill its lanes.
#pragma once

#include "cpu/conv_problem.h"
#include "cpu/machine.h"

namespace pykernels::cpu {

constexpr int kSlidingVectors = 3;  // of a register tile

// Depends on the filter's shape and the machine's arithmetic alone.
struct SlidingFormat {
  bool is_dot;
  int64_t words;
  int64_t channels, columns;  // of one group
  int64_t slice;              // channels whose products are summed in registers

  static SlidingFormat of(const ConvProblem& problem, Machine machine);

  int64_t step_channels() const { return is_dot ? 2 * words : words; }
  int64_t steps(int64_t count) const { return ceil_div(count, step_channels()); }  // for each tap
  int64_t vectors(int64_t count) const { return ceil_div(count * words, kLanes); }
  int64_t slices() const { return ceil_div(channels, slice); }
  Range slice_range(int64_t index) const { return Range{0, channels}.block(index, slice); }

  // Of kTileRows outputs by so many columns of one group, in vector multiply-adds.
  double tile_cost(double tap_rows, double tap_columns, int64_t count) const;
};

// Calls body(constant).
template <class Body>
PYKERNELS_INLINE void with_dot([[maybe_unused]] bool is_dot, Body body) {
  if constexpr (kLanes == 16) {
    if (is_dot) return body(std::true_type{});
  }
  body(std::false_type{});
}

// Calls body(constant) with a count from kLeast to kMost.
template <int kLeast, int kMost, class Body>
PYKERNELS_INLINE void with_count(int64_t count, Body body) {
  if constexpr (kLeast < kMost) {
    if (count > kLeast) return with_count<kLeast + 1, kMost>(count, body);
  }
  body(std::integral_constant<int, kLeast>{});
}

// Calls body(words, is_dot) with constants.
template <class Body>
PYKERNELS_INLINE void with_words(const SlidingFormat& format, Body body) {
  with_dot(format.is_dot, [&](auto is_dot) PYKERNELS_LAMBDA {
    with_count<0, 2>(format.words / 2, [&](auto log) PYKERNELS_LAMBDA {
      body(std::integral_constant<int, 1 << log()>{}, is_dot);
    });
  });
}

// The filter of one group.
Filter group_of(const Filter& filter, const ConvProblem& problem, int64_t group);

struct SlidingFilter {
  SlidingFormat format;
  int64_t taps, groups, columns;  // the columns of each group that it holds
  float* data = nullptr;

  int64_t vector_pitch() const { return (taps * format.steps(format.slice) | 1) * kLanes; }
  int64_t slice_pitch() const { return format.vectors(columns) * vector_pitch(); }
  int64_t size() const { return groups * format.slices() * slice_pitch(); }

  // `column` is a multiple of kLanes.
  float* at(int64_t group, int64_t slice, int64_t column) const {
    return data + (group * format.slices() + slice) * slice_pitch() +
           format.vectors(column) * vector_pitch();
  }

  // Packs a block of one slice of one group's filter to `out`.
  void fill(const Filter& filter, FilterBlock block, float* out, float* scratch) const;
  int64_t scratch_size() const { return filter_size(taps * format.slice, kFilledColumns); }

  // Packs all of it, on all threads.
  void pack(const Filter& filter, const ConvProblem& problem, Context& context) const;

 private:
  static constexpr int64_t kFilledColumns = 32;  // at a time
};

}  // namespace pykernels::cpu
