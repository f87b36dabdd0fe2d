// The transforms of Winograd's algorithm, on vectors of channels:
//   output = At [(G filter Gt) * (Bt input B)] A
//   filter gradient = Gt [sum of (Bt input B) * (A gradient At)] G
#pragma once

#include <array>

#include "cpu/vector.h"
#include "cpu/winograd_scheme.h"

namespace pykernels::cpu {

template <size_t N>
using Line = std::array<Vec, N>;

// input is Bt, filter is G, output is At, gradient is A and filter_grad is Gt.
template <const Scheme& kScheme>
struct Winograd;

// The points are 0, 1, -1, 2 and -1/2, which round less than the usual 0, +-1, +-2.
template <>
struct Winograd<kF4x3> {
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
struct Winograd<kF2x3> {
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

// The points of F(4, 3), and -2.
template <>
struct Winograd<kF4x4> {
  // Differences come first here too. Photos are smooth, so most of these are exact.
  static PYKERNELS_INLINE Line<7> input(const Line<7>& d) {
    Line<5> e;
    Line<4> m;  // the differences of d[i + 1] + 2 d[i], of which this is F(4, 3)'s transform
    unroll<5>([&](int i) PYKERNELS_LAMBDA { e[i] = d[i + 2] - d[i]; });
    unroll<4>([&](int i) PYKERNELS_LAMBDA { m[i] = e[i + 1] + 2.f * e[i]; });
    return {(m[2] - m[0]) - 1.5f * m[1],
            (m[2] + m[1]) - 1.5f * (e[2] + 3.f * (d[3] + d[2])),
            (m[2] - m[1]) - 1.5f * (e[2] + (d[3] - d[2])),
            m[2] + 0.5f * m[1],
            m[2] - 2.f * m[1],
            (e[3] - e[1]) - 1.5f * e[2],
            (m[3] - m[1]) - 1.5f * m[2]};
  }

  static PYKERNELS_INLINE Line<7> filter(const Line<4>& g) {
    Line<7> u = gradient(g);
    unroll<6>([&](int i) PYKERNELS_LAMBDA { u[i] *= kScales[i]; });
    return u;
  }

  static PYKERNELS_INLINE Line<4> output(const Line<7>& m) {
    const Vec even = m[1] + m[2], odd = m[1] - m[2], far_even = m[3] + m[5], far_odd = m[3] - m[5];
    return {(m[0] + even) + (far_even + m[4]), odd + 2.f * far_odd - 0.5f * m[4],
            even + 4.f * far_even + 0.25f * m[4], (odd + m[6]) + 8.f * far_odd - 0.125f * m[4]};
  }

  static PYKERNELS_INLINE Line<7> gradient(const Line<4>& y) {
    const Line<6> v = Winograd<kF4x3>::gradient(y);
    return {v[0], v[1], v[2], v[3], v[4], (y[0] + 4.f * y[2]) - 2.f * (y[1] + 4.f * y[3]), v[5]};
  }

  static PYKERNELS_INLINE Line<4> filter_grad(Line<7> u) {
    unroll<6>([&](int i) PYKERNELS_LAMBDA { u[i] *= kScales[i]; });
    return output(u);
  }

 private:
  static constexpr float kScales[] = {1.f / 2, -1.f / 9, 1.f / 3, 1.f / 60, -32.f / 45, -1.f / 36};
};

// The points are 0, 1, -1 and 2. The middle tap is the second of a pair whose first is zero. Bt has
// all the scales, so that this tap is the same filter at each of its points.
template <>
struct Winograd<kStrided> {
  static PYKERNELS_INLINE Line<5> of_pairs(const Line<5>& d) {
    const Vec e0 = d[2] - d[0], e1 = d[3] - d[1], e2 = d[4] - d[2], sixth = e1 * (1.f / 6);
    return {0.5f * e1 - e0, 0.5f * ((d[2] + d[1]) - e1), 0.5f * (d[2] - d[1]) - sixth, sixth,
            e2 - 2.f * e1};
  }

  static PYKERNELS_INLINE Line<9> input(const Line<9>& d) {
    const Line<5> outer = of_pairs({d[0], d[2], d[4], d[6], d[8]});
    const Line<5> middle = of_pairs({Vec{}, d[1], d[3], d[5], d[7]});
    return {outer[0],  outer[1],   outer[2],        outer[3], outer[4],
            middle[1], -middle[2], 2.f * middle[3], middle[4]};
  }

  static PYKERNELS_INLINE Line<6> filter(const Line<3>& g) {
    return {g[0], g[0] + g[2], g[0] - g[2], g[0] + 2.f * g[2], g[2], g[1]};
  }

  static PYKERNELS_INLINE Line<4> output(const Line<5>& m) {
    const Vec even = m[1] + m[2], odd = m[1] - m[2];
    return {(m[0] + m[3]) + even, odd + 2.f * m[3], even + 4.f * m[3], (odd + m[4]) + 8.f * m[3]};
  }

  static PYKERNELS_INLINE Line<5> gradient(const Line<4>& y) {
    const Line<6> v = Winograd<kF4x3>::gradient(y);
    return {v[0], v[1], v[2], v[3], v[5]};
  }

  static PYKERNELS_INLINE Line<3> filter_grad(const Line<6>& u) {
    return {(u[0] + u[3]) + (u[1] + u[2]), u[5], ((u[1] - u[2]) + u[4]) + 2.f * u[3]};
  }
};

// Here the middle tap is the first of its pair. There is no weight gradient by this scheme.
template <>
struct Winograd<kSpread> {
  static PYKERNELS_INLINE Line<5> input(const Line<5>& d) {
    return Winograd<kStrided>::of_pairs(d);
  }
  static PYKERNELS_INLINE Line<6> filter(const Line<3>& g) { return Winograd<kStrided>::filter(g); }

  static PYKERNELS_INLINE Line<8> output(const Line<9>& m) {
    const Line<4> outer = Winograd<kStrided>::output({m[0], m[1], m[2], m[3], m[4]});
    const Line<4> middle = Winograd<kStrided>::output({m[5], m[6], m[7], m[8], broadcast(-0.f)});
    return {middle[0], outer[0], middle[1], outer[1], middle[2], outer[2], middle[3], outer[3]};
  }
};

// Calls body(Winograd<scheme>{}), for a scheme that has a weight gradient or for any.
template <class Body>
PYKERNELS_INLINE void with_forward_scheme(const Scheme& scheme, Body body) {
  if (&scheme == &kF2x3) return body(Winograd<kF2x3>{});
  if (&scheme == &kF4x3) return body(Winograd<kF4x3>{});
  if (&scheme == &kF4x4) return body(Winograd<kF4x4>{});
  body(Winograd<kStrided>{});
}

template <class Body>
PYKERNELS_INLINE void with_scheme(const Scheme& scheme, Body body) {
  &scheme == &kSpread ? body(Winograd<kSpread>{}) : with_forward_scheme(scheme, body);
}

// How many vectors a transform takes and gives.
template <auto kTransform>
constexpr int kTakes =
    []<class R, class A>(R (*)(A)) { return sizeof(A) / sizeof(Vec); }(kTransform);
template <auto kTransform>
constexpr int kGives = sizeof(kTransform({})) / sizeof(Vec);

// Applies a transform down the columns of a square and then along its rows. It calls
// read(row, column) column by column, and write(row, column, value) row by row.
template <auto kTransform, class Read, class Write>
PYKERNELS_INLINE void transform_square(Read read, Write write) {
  constexpr int kIn = kTakes<kTransform>, kOut = kGives<kTransform>;
  const auto each_line = [](auto count, auto body) PYKERNELS_LAMBDA {
    constexpr int kCount = decltype(count)::value;
    if constexpr (kIn * kOut <= 36) {
      unroll<kCount>(body);
    } else {
#pragma GCC unroll 1  // as the halfway results are far too many for registers
      for (int i = 0; i < kCount; ++i) body(i);
    }
  };
  Line<kOut> half[kIn];
  Line<kIn> line;
  each_line(std::integral_constant<int, kIn>{}, [&](int column) PYKERNELS_LAMBDA {
    unroll<kIn>([&](int row) PYKERNELS_LAMBDA { line[row] = read(row, column); });
    half[column] = kTransform(line);
  });
  each_line(std::integral_constant<int, kOut>{}, [&](int row) PYKERNELS_LAMBDA {
    unroll<kIn>([&](int column) PYKERNELS_LAMBDA { line[column] = half[column][row]; });
    const Line<kOut> result = kTransform(line);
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
