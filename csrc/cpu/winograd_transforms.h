// The transforms of Winograd's F(m x m, 3x3), on vectors of channels:
//   output = At [(G filter Gt) * (Bt input B)] A
//   filter gradient = Gt [sum of (Bt input B) * (A gradient At)] G
// The last point is infinity. It serves only a tile's last output, so a shorter tile skips it.
#pragma once

#include <array>

#include "cpu/vector.h"

namespace pykernels::cpu {

template <size_t N>
using Line = std::array<Vec, N>;

// input is Bt, filter is G, output is At, gradient is A and filter_grad is Gt.
template <int kOutputs>
struct Winograd;

// The points are 0, 1, -1, 2 and -1/2, which round less than the usual 0, +-1, +-2.
template <>
struct Winograd<4> {
  // Differences come first, so a large common offset cancels exactly at all points but one.
  static PYKERNELS_INLINE Line<6> input(const Line<6>& d) {
    const Vec e0 = d[2] - d[0], e1 = d[3] - d[1], e2 = d[4] - d[2], e3 = d[5] - d[3];
    return {(e2 - e0) - 1.5f * e1,
            (e2 + e1) - 1.5f * (d[3] + d[2]),
            (e2 - e1) - 1.5f * (d[3] - d[2]),
            e2 + 0.5f * e1,
            e2 - 2.f * e1,
            (e3 - e1) - 1.5f * e2};
  }

  static PYKERNELS_INLINE Line<6> filter(const Line<3>& g) {
    const Vec ends = g[0] + g[2];
    return {g[0],
            (ends + g[1]) * (-1.f / 3),
            (ends - g[1]) * (1.f / 3),
            (g[0] + 2.f * g[1] + 4.f * g[2]) * (1.f / 15),
            (g[0] - 0.5f * g[1] + 0.25f * g[2]) * (-16.f / 15),
            g[2]};
  }

  static PYKERNELS_INLINE Line<4> output(const Line<6>& m) {
    const Vec even = m[1] + m[2], odd = m[1] - m[2];
    return {(m[0] + even) + (m[3] + m[4]), odd + 2.f * m[3] - 0.5f * m[4],
            even + 4.f * m[3] + 0.25f * m[4], (odd + m[5]) + 8.f * m[3] - 0.125f * m[4]};
  }

  static PYKERNELS_INLINE Line<6> gradient(const Line<4>& y) {
    const Vec even = y[0] + y[2], odd = y[1] + y[3];
    return {y[0],
            even + odd,
            even - odd,
            (y[0] + 4.f * y[2]) + 2.f * (y[1] + 4.f * y[3]),
            (y[0] + 0.25f * y[2]) - 0.5f * (y[1] + 0.25f * y[3]),
            y[3]};
  }

  static PYKERNELS_INLINE Line<3> filter_grad(const Line<6>& u) {
    const Vec even = (u[2] - u[1]) * (1.f / 3), odd = (u[1] + u[2]) * (-1.f / 3);
    const Vec two = u[3] * (1.f / 15), half = u[4] * (-16.f / 15);
    return {(u[0] + even) + (two + half), odd + 2.f * two - 0.5f * half,
            (u[5] + even) + 4.f * two + 0.25f * half};
  }
};

// The points are 0, 1 and -1.
template <>
struct Winograd<2> {
  static PYKERNELS_INLINE Line<4> input(const Line<4>& d) {
    return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]};
  }

  static PYKERNELS_INLINE Line<4> filter(const Line<3>& g) {
    const Vec ends = 0.5f * (g[0] + g[2]);
    return {g[0], ends + 0.5f * g[1], ends - 0.5f * g[1], g[2]};
  }

  static PYKERNELS_INLINE Line<2> output(const Line<4>& m) {
    return {m[0] + (m[1] + m[2]), (m[1] - m[2]) + m[3]};
  }

  static PYKERNELS_INLINE Line<4> gradient(const Line<2>& y) {
    return {y[0], y[0] + y[1], y[0] - y[1], y[1]};
  }

  static PYKERNELS_INLINE Line<3> filter_grad(const Line<4>& u) {
    const Vec even = 0.5f * (u[1] + u[2]);
    return {u[0] + even, 0.5f * (u[1] - u[2]), even + u[3]};
  }
};

// Calls body(constant) with a tile's outputs along one side as a constant.
template <class Body>
PYKERNELS_INLINE void with_tile_size(int size, Body body) {
  size == 4 ? body(std::integral_constant<int, 4>{}) : body(std::integral_constant<int, 2>{});
}

// Applies a transform of kIn vectors down the columns of a square and then along its rows. It calls
// read(row, column) column by column, and write(row, column, value) row by row.
template <int kIn, auto kTransform, class Read, class Write>
PYKERNELS_INLINE void transform_square(Read read, Write write) {
  using Result = decltype(kTransform({}));
  constexpr int kOut = std::tuple_size_v<Result>;
  Result half[kIn];
  Line<kIn> line;
  unroll<kIn>([&](int column) PYKERNELS_LAMBDA {
    unroll<kIn>([&](int row) PYKERNELS_LAMBDA { line[row] = read(row, column); });
    half[column] = kTransform(line);
  });
  unroll<kOut>([&](int row) PYKERNELS_LAMBDA {
    unroll<kIn>([&](int column) PYKERNELS_LAMBDA { line[column] = half[column][row]; });
    const Result result = kTransform(line);
    unroll<kOut>([&](int column) PYKERNELS_LAMBDA { write(row, column, result[column]); });
  });
}

// A square of vectors in memory, to be gone through once in transform_square()'s order.
template <class T>
struct Square {
  T* data;
  int64_t row_pitch, column_pitch;

  PYKERNELS_INLINE auto reader() const {
    return [*this, at = data](int row, int column) PYKERNELS_MUTABLE_LAMBDA {
      if (row == 0 && column > 0) at = opaque(at + column_pitch);
      return load(at + row * row_pitch);
    };
  }

  PYKERNELS_INLINE auto writer(bool adds = false) const {
    return [*this, adds, at = data](int row, int column, Vec v) PYKERNELS_MUTABLE_LAMBDA {
      if (column == 0 && row > 0) at = opaque(at + row_pitch);
      store(at + column * column_pitch, adds ? v + load(at + column * column_pitch) : v);
    };
  }
};

}  // namespace pykernels::cpu
