// The vector type, and the only code that knows which instruction set it is compiled for.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "common/tasks.h"
#include "cpu/sanitizer.h"

#ifdef __SANITIZE_ADDRESS__  // unrolled code with a check at each access takes minutes to compile
#define PYKERNELS_LAMBDA
#else
#define PYKERNELS_LAMBDA __attribute__((always_inline))
#endif
#define PYKERNELS_INLINE inline PYKERNELS_LAMBDA
#ifdef __clang__  // each compiler refuses the other's order
#define PYKERNELS_MUTABLE_LAMBDA PYKERNELS_LAMBDA mutable
#else
#define PYKERNELS_MUTABLE_LAMBDA mutable PYKERNELS_LAMBDA
#endif

namespace pykernels::cpu {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr bool kMasksAreFree = kLanes == 16;  // a partial load is as fast as a whole one
constexpr int kLine = 64;                     // bytes of a cache line

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
typedef double Doubles __attribute__((vector_size(4 * kLanes)));  // half as many lanes

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

constexpr int64_t size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Calls body(T{}) with the element type that `dtype` names.
template <class Body>
PYKERNELS_INLINE void with_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  body(Float16{});
}

// How many lanes of a vector hold data: all of them, or the first few.
using Full = std::integral_constant<int, kLanes>;
using Partial = int;

// Calls body(offset, lanes) for the vectors that cover [0, count). The partial one comes first,
// so that a body may store it whole and let the others overwrite what spills over.
template <class Body>
PYKERNELS_INLINE void for_each_vector(int64_t count, Body body) {
  const int64_t whole = count / kLanes * kLanes;
  if (whole < count) body(whole, Partial(count - whole));
  for (int64_t offset = 0; offset < whole; offset += kLanes) body(offset, Full{});
}

// For a long body, which is better compiled once where that costs nothing.
template <class Body>
PYKERNELS_INLINE void for_each_masked_vector(int64_t count, Body body) {
  if constexpr (kMasksAreFree) {
    for (int64_t i = 0; i < count; i += kLanes)
      body(i, Partial(std::min<int64_t>(count - i, kLanes)));
  } else {
    for_each_vector(count, body);
  }
}

// Calls body(i) for each constant i below kCount.
template <int kCount, class Body>
PYKERNELS_INLINE void unroll(Body body) {
  [&]<int... i>(std::integer_sequence<int, i...>) PYKERNELS_LAMBDA {
    (body(std::integral_constant<int, i>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

// Calls body(value), as a constant if it is one of these.
template <int... kUsual, class Body>
PYKERNELS_INLINE void with_constant(int value, Body body) {
  if (!((value == kUsual && (body(std::integral_constant<int, kUsual>{}), true)) || ...))
    body(value);
}

// The same pointer or index, but the compiler cannot tell. Left alone, it works out every address
// of an unrolled loop in advance and keeps them on the stack.
template <class T>
PYKERNELS_INLINE T opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

// The same value, which the compiler would otherwise load again for each of its uses.
PYKERNELS_INLINE Vec in_register(Vec v) {
#if defined(__x86_64__)
  asm("" : "+v"(v));
#endif
  return v;
}

template <class V, class Element>
PYKERNELS_INLINE V vector_of(Element element) {
  return [&]<int... i>(std::integer_sequence<int, i...>) PYKERNELS_LAMBDA {
    return V{element(i)...};
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(V{}[0])>{});
}

PYKERNELS_INLINE Vec broadcast(float value) { return value - Vec{}; }  // keeps the sign of zero

// Keeps a NaN in v.
PYKERNELS_INLINE Vec at_least(Vec floor, Vec v) {
#if defined(__AVX512F__)
  return _mm512_max_ps(floor, v);
#elif defined(__AVX2__)
  return _mm256_max_ps(floor, v);
#else
  return floor > v ? floor : v;
#endif
}
PYKERNELS_INLINE Vec relu(Vec v) { return at_least(Vec{}, v); }

PYKERNELS_INLINE Vec square_root(Vec v) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(v);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(v);
#else
  return vector_of<Vec>([&](int i) { return __builtin_sqrtf(v[i]); });
#endif
}

PYKERNELS_INLINE Ints first_lanes(int count) {
  return vector_of<Ints>([](int i) { return i; }) < count;
}

// The lanes of `low` below `lane`, and the rest from `high`.
PYKERNELS_INLINE Vec blend_from(int lane, Vec low, Vec high) {
#if defined(__AVX512F__)
  return _mm512_mask_mov_ps(low, 0xffff << lane, high);
#else
  return first_lanes(lane) ? low : high;
#endif
}

// All lanes or none.
#if defined(__AVX512F__)
using Mask = __mmask16;
PYKERNELS_INLINE Mask mask_of(bool all) { return -int{all}; }
PYKERNELS_INLINE Vec keep(Mask mask, Vec v) { return _mm512_maskz_mov_ps(mask, v); }
#else
using Mask = Ints;
PYKERNELS_INLINE Mask mask_of(bool all) { return Ints{} - int{all}; }
PYKERNELS_INLINE Vec keep(Mask mask, Vec v) { return (Vec)((Ints)v & mask); }
#endif

PYKERNELS_INLINE bool any_lane(Ints condition) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)condition) != 0;
#else
  int32_t any = 0;
  for (int i = 0; i < kLanes; ++i) any |= condition[i];
  return any;
#endif
}

// ---- Conversions. Rounding is to nearest even. ----

PYKERNELS_INLINE Words extend(Halves v) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32((__m256i)v);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)v);
#else
  return __builtin_convertvector(v, Words);
#endif
}

// For values that fit.
PYKERNELS_INLINE Halves shorten(Words v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)v),
                                  _mm256_extracti128_si256((__m256i)v, 1));
#else
  return __builtin_convertvector(v, Halves);
#endif
}

PYKERNELS_INLINE Bytes to_bytes(Ints v) {
  return __builtin_convertvector(shorten((Words)v), Bytes);
}

PYKERNELS_INLINE Ints from_bytes(Bytes v) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepu8_epi32((__m128i)v);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)v));
#else
  return __builtin_convertvector(v, Ints);
#endif
}

PYKERNELS_INLINE Vec widen(Vec v, float) { return v; }
PYKERNELS_INLINE Vec narrow(Vec v, float) { return v; }

PYKERNELS_INLINE Vec widen(Halves v, BFloat16) { return (Vec)(extend(v) << 16); }
PYKERNELS_INLINE Halves narrow(Vec v, BFloat16) {
#if defined(__AVX512F__)
  const __m512i bits = (__m512i)v;
  const __m512i half =
      _mm512_mask_blend_epi32(_mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000)),
                              _mm512_set1_epi32(0x7fff), _mm512_set1_epi32(0x8000));
  const __m512i rounded = _mm512_mask_add_epi32(_mm512_set1_epi32(0x7fc00000),
                                                _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q), bits, half);
  const Ints high_halves = vector_of<Ints>([](int i) { return (4 * i + 1) | (4 * i + 3) << 16; });
  return (Halves)_mm512_castsi512_si256(_mm512_permutexvar_epi16((__m512i)high_halves, rounded));
#else
  const Words bits = (Words)v, rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return shorten(v == v ? rounded : Words{} + 0x7fc0);
#endif
}

PYKERNELS_INLINE Vec widen(Halves v, Float16) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)v);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)v);
#elif defined(__aarch64__)
  return vcvt_f32_f16((float16x4_t)v);
#else
  const Words bits = extend(v), magnitude = (bits & 0x7fff) << 13;
  const Words finite = (Words)((Vec)magnitude * 0x1p112f);  // moves the exponent's bias
  return (Vec)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (bits >> 15 << 31));
#endif
}

PYKERNELS_INLINE Halves narrow(Vec v, Float16) {
#if defined(__AVX512F__)
  return (Halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  return (Halves)vcvt_f16_f32(v);
#else
  const Words magnitude = (Words)v & 0x7fffffff;
  const Words normal = (magnitude - 0x38000000 + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const Words subnormal = (Words)((Vec)magnitude + 0.5f) - 0x3f000000;  // the addition rounds
  Words bits = magnitude < 0x38800000 ? subnormal : normal;
  bits = magnitude >= 0x47800000 ? Words{} + 0x7c00 : bits;
  bits = magnitude > 0x7f800000 ? Words{} + 0x7e00 : bits;
  return shorten(bits | ((Words)v >> 31 << 15));
#endif
}

// What reading back a stored value would give.
template <class T>
PYKERNELS_INLINE Vec rounded(Vec v) {
  return widen(narrow(v, T{}), T{});
}

// A vector in double precision, for sums.
struct Wide {
  Doubles low, high;
};

PYKERNELS_INLINE Wide to_wide(Vec v) {
#if defined(__AVX512F__)
  return {_mm512_cvtps_pd(_mm512_castps512_ps256(v)),
          _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, 1))};
#elif defined(__AVX2__)
  return {_mm256_cvtps_pd(_mm256_castps256_ps128(v)), _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1))};
#else
  return {Doubles{v[0], v[1]}, Doubles{v[2], v[3]}};
#endif
}

PYKERNELS_INLINE double sum_of(Doubles v) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_pd(v);
#else
  return kLanes == 4 ? v[0] + v[1] : (v[0] + v[1]) + (v[kLanes / 2 - 2] + v[kLanes / 2 - 1]);
#endif
}

PYKERNELS_INLINE Vec from_wide(Wide v) {
  return vector_of<Vec>([&](int i) PYKERNELS_LAMBDA {
    const int lane = i % (kLanes / 2);
    return float(i == lane ? v.low[lane] : v.high[lane]);
  });
}

// ---- Memory. Nothing needs alignment, and lanes without data read as zero. ----

// Copies of fixed sizes beat both memcpy and AVX2's masked store.
template <int kPiece>
PYKERNELS_INLINE void copy_short(void* to, const void* from, int bytes) {
  const int done = bytes & kPiece;
  if (done) std::memcpy(to, from, kPiece);
  if constexpr (kPiece > 1) {
    copy_short<kPiece / 2>(static_cast<char*>(to) + done, static_cast<const char*>(from) + done,
                           bytes);
  }
}

template <class V, class Lanes = Full>
PYKERNELS_INLINE V load_raw(const void* from, Lanes lanes = {}) {
  V v{};
  if constexpr (!std::is_same_v<Lanes, Full>) check_access(from, lanes * (sizeof(V) / kLanes));
  if constexpr (std::is_same_v<Lanes, Full>) {
    std::memcpy(&v, from, sizeof(V));
#if defined(__AVX512F__)
  } else if constexpr (std::is_same_v<V, Vec>) {
    v = _mm512_maskz_loadu_ps((1 << lanes) - 1, from);
  } else if constexpr (std::is_same_v<V, Halves>) {
    v = (Halves)_mm256_maskz_loadu_epi16((1 << lanes) - 1, from);
  } else if constexpr (std::is_same_v<V, Bytes>) {
    v = (Bytes)_mm_maskz_loadu_epi8((1 << lanes) - 1, from);
#elif defined(__AVX2__)
  } else if constexpr (std::is_same_v<V, Vec>) {
    v = _mm256_maskload_ps(static_cast<const float*>(from), (__m256i)first_lanes(lanes));
  } else if constexpr (std::is_same_v<V, Halves>) {  // whole pairs, and then the last lane
    const __m128i pairs = _mm256_castsi256_si128((__m256i)first_lanes(lanes / 2));
    uint16_t last;
    std::memcpy(&last, static_cast<const char*>(from) + 2 * (lanes - 1), 2);
    v = (Halves)_mm_maskload_epi32(static_cast<const int*>(from), pairs);
    v = Halves{0, 1, 2, 3, 4, 5, 6, 7} == uint16_t(lanes - 1) ? Halves{} + last : v;
#endif
  } else {
    copy_short<sizeof(V)>(&v, from, lanes * (sizeof(V) / kLanes));
  }
  return v;
}

template <class V, class Lanes = Full>
PYKERNELS_INLINE void store_raw(void* to, V v, Lanes lanes = {}) {
  if constexpr (!std::is_same_v<Lanes, Full>) check_access(to, lanes * (sizeof(V) / kLanes));
  if constexpr (std::is_same_v<Lanes, Full>) {
    std::memcpy(to, &v, sizeof(V));
#if defined(__AVX512F__)
  } else if constexpr (std::is_same_v<V, Vec>) {
    _mm512_mask_storeu_ps(to, (1 << lanes) - 1, v);
  } else if constexpr (std::is_same_v<V, Halves>) {
    _mm256_mask_storeu_epi16(to, (1 << lanes) - 1, (__m256i)v);
  } else if constexpr (std::is_same_v<V, Bytes>) {
    _mm_mask_storeu_epi8(to, (1 << lanes) - 1, (__m128i)v);
#endif
  } else {
    copy_short<sizeof(V)>(to, &v, lanes * (sizeof(V) / kLanes));
  }
}

template <class T, class Lanes = Full>
PYKERNELS_INLINE Vec load(const T* from, Lanes lanes = {}) {
  return widen(load_raw<decltype(narrow(Vec{}, T{}))>(from, lanes), T{});
}

template <class T, class Lanes = Full>
PYKERNELS_INLINE void store(T* to, Vec v, Lanes lanes = {}) {
  store_raw(to, narrow(v, T{}), lanes);
}

// Fewer than a vector has.
PYKERNELS_INLINE void store_bytes(void* to, Vec v, int bytes) {
  check_access(to, bytes);
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, (__m512i)v);
#else
  copy_short<sizeof(Vec) / 2>(to, &v, bytes);
#endif
}

template <class T, class Lanes>
constexpr bool kCanStream = sizeof(T) * kLanes == kLine && std::is_same_v<Lanes, Full>;

// Past the caches, and without first reading the line, if the vector fills one.
template <class T, class Lanes>
PYKERNELS_INLINE void stream(T* to, Vec v, Lanes lanes) {
#if defined(__AVX512F__)
  if constexpr (kCanStream<T, Lanes>) {
    check_access(to, sizeof(Vec));
    if (reinterpret_cast<uintptr_t>(to) % kLine == 0) return _mm512_stream_ps(to, v);
  }
#endif
  store(to, v, lanes);
}

// Lets other threads see what this one has streamed.
PYKERNELS_INLINE void finish_streams() {
#if defined(__AVX512F__)
  _mm_sfence();
#endif
}

// Lane i is from[i * stride].
template <class T, class Lanes>
PYKERNELS_INLINE Vec gather(const T* from, int64_t stride, Lanes lanes) {
  using Raw = decltype(narrow(Vec{}, T{}));
  using Element = std::remove_reference_t<decltype(Raw{}[0])>;
  return widen(vector_of<Raw>([&](int i) PYKERNELS_LAMBDA {
                 return Element(i < lanes ? from[i * stride] : T{});
               }),
               T{});
}

template <class T>
PYKERNELS_INLINE void scatter(T* to, int64_t stride, Vec v, int lanes) {
  const auto raw = narrow(v, T{});
  for (int i = 0; i < lanes; ++i) to[i * stride] = T(raw[i]);
}

// Into L2.
PYKERNELS_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

}  // namespace pykernels::cpu
