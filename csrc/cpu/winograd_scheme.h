// The variants of Winograd's algorithm, as tables. winograd_transforms.h has their arithmetic.
//
// A tile of the input and the filter are each taken to some points. A term multiplies an input
// point by a filter point into a point of the sums, from which the tile's outputs follow.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <utility>

namespace pykernels::cpu {

struct Scheme {
  // Along one side. `is_optional` if it serves only the output that a short tile lacks.
  struct SideTerm {
    int input, filter, sum;
    bool is_optional = false;
  };

  struct Term {
    int input, filter, sum;
    bool needs_height, needs_width;             // of a whole tile
    bool opens_input, opens_filter, opens_sum;  // no earlier term has that point
  };

  const char* name;
  int size, taps;  // a tile's outputs and the filter's taps along one side
  int stride = 1;
  int spread = 1;  // pixels that an output stands for; with 2, a short tile lacks its first output
  int inputs = 0, filters = 0, sums = 0;  // points of a whole tile

  // Without a stride there is one term for each point, and the last point is infinity.
  constexpr Scheme(const char* name, int size, int taps) : name(name), size(size), taps(taps) {
    for (int i = 0; i < size + taps - 1; ++i) side_[side_count_++] = {i, i, i};
    side_[side_count_ - 1].is_optional = true;
    square();
  }

  constexpr Scheme(const char* name, int stride, int spread, std::array<SideTerm, 9> side)
      : name(name), size(4), taps(3), stride(stride), spread(spread), side_(side), side_count_(9) {
    square();
  }

  // Those with the same filter point adjoin.
  constexpr std::span<const Term> terms() const {
    return {terms_.data(), size_t(side_count_ * side_count_)};
  }
  constexpr int side_terms() const { return side_count_; }
  constexpr int optional_terms() const {
    return std::count_if(side_.begin(), side_.end(), [](SideTerm t) { return t.is_optional; });
  }

 private:
  constexpr void square() {
    for (const SideTerm& term : side_) {
      inputs = std::max(inputs, term.input + 1);
      filters = std::max(filters, term.filter + 1);
      sums = std::max(sums, term.sum + 1);
    }
    int count = 0;
    bool seen[3][81] = {};
    const auto opens = [&](int role, int point) { return !std::exchange(seen[role][point], true); };
    for (int filter = 0; filter < filters * filters; ++filter) {
      for (int i = 0; i < side_count_ * side_count_; ++i) {
        const SideTerm y = side_[i / side_count_], x = side_[i % side_count_];
        if (y.filter * filters + x.filter != filter) continue;
        const int input = y.input * inputs + x.input, sum = y.sum * sums + x.sum;
        terms_[count++] = {
            input,           filter,           sum,          y.is_optional, x.is_optional,
            opens(0, input), opens(1, filter), opens(2, sum)};
      }
    }
    inputs *= inputs, filters *= filters, sums *= sums;
  }

  std::array<SideTerm, 9> side_{};
  int side_count_ = 0;
  std::array<Term, 81> terms_{};
};

// F(outputs, taps).
inline constexpr Scheme kF2x3("2x2", 2, 3), kF4x3("4x4", 4, 3), kF4x4("4x4 of 4 taps", 4, 4);

// Three taps at a stride of 2. The outer two are F(4, 2) on every other pixel, and the middle one
// multiplies four points of the pixels in between: 9 products for 12.
// clang-format off
inline constexpr Scheme kStrided("strided", 2, 1, {{
    {0, 0, 0}, {1, 1, 1}, {2, 2, 2}, {3, 3, 3}, {4, 4, 4, true},
               {5, 5, 1}, {6, 5, 2}, {7, 5, 3}, {8, 5, 4, true}}});

// Its data gradient, where an output is a pair of pixels: one of the middle tap, one of the others.
inline constexpr Scheme kSpread("strided", 1, 2, {{
    {0, 0, 0, true}, {1, 1, 1}, {2, 2, 2}, {3, 3, 3}, {4, 4, 4},
    {0, 5, 5, true}, {1, 5, 6}, {2, 5, 7}, {3, 5, 8}}});
// clang-format on

}  // namespace pykernels::cpu
