// A filter as the right factors of an algorithm's products: one for each phase of a direct
// convolution, or for each of Winograd's points.
#pragma once

#include "cpu/conv_problem.h"
#include "cpu/winograd_scheme.h"

namespace pykernels::cpu {

struct Algorithm {
  const Scheme* scheme;  // Winograd's, or null for a direct convolution
  Format format;

  int points() const { return scheme ? scheme->filters : 1; }  // of the filter
};

// All of a filter, or one block of it.
class PackedFilter {
 public:
  PackedFilter(Algorithm algorithm, int64_t taps, int64_t channels, int64_t columns);

  int64_t size() const { return pitch_ * algorithm_.points(); }
  int64_t scratch_size(int64_t columns) const;

  PackedFilter at(const float* data) const {
    PackedFilter result = *this;
    result.first_ = first_.at(data);
    return result;
  }

  Factor operator[](int point) const { return first_.moved(point * pitch_, point * pitch_); }

  // Fills all of it from a block of this size. Each of Winograd's points then still needs
  // pack_in_place(), which is best left until it is multiplied.
  void fill(const Filter& filter, FilterBlock block, float* scratch) const;

  // Packs a whole filter, on all threads.
  void pack(const Filter& filter, Context& context) const;

 private:
  bool is_cut_by_channel() const { return algorithm_.scheme || taps_ == 1; }  // into its slices
  PackedFilter part(int64_t slice, Range columns) const;

  Algorithm algorithm_;
  int64_t taps_;
  Factor first_;
  int64_t pitch_;
};

}  // namespace pykernels::cpu
