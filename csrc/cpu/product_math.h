// The instructions of a product's inner loop. Those for 16 bits are not part of the instruction set
// that the file is compiled for, so they are assembly, and only a plan that saw them may ask.
#pragma once

#include "cpu/vector.h"

namespace pykernels::cpu {

// The volatile ones keep the order in which a tile issues them, and with it the count of registers.
PYKERNELS_INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(__AVX2__)
  asm volatile("vfmadd231ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += a * b;
#endif
}

// The longest series of words that a load can repeat over a vector on every instruction set.
constexpr int kPiece = 4;

// So many words of 32 bits, over and over.
template <int kWords>
PYKERNELS_INLINE Vec repeat_words(const void* from) {
  if constexpr (kWords < kPiece) {
    std::conditional_t<kWords == 1, float, double> words;
    std::memcpy(&words, from, sizeof(words));
    return (Vec)vector_of<std::conditional_t<kWords == 1, Vec, Doubles>>(
        [&](int) PYKERNELS_LAMBDA { return words; });
  } else {
#if defined(__AVX512F__)
    return _mm512_broadcast_f32x4(_mm_loadu_ps(static_cast<const float*>(from)));
#elif defined(__AVX2__)
    return _mm256_broadcast_ps(static_cast<const __m128*>(from));
#else
    return load_raw<Vec>(from);
#endif
  }
}

// Stores (or adds) consecutive pieces of so many lanes, `pitch` floats apart.
template <int kSize, bool kAdds = false>
PYKERNELS_INLINE void store_pieces(float* to, int64_t pitch, Vec v) {
  typedef float Piece __attribute__((vector_size(4 * kSize)));
  unroll<kLanes / kSize>([&](int index) PYKERNELS_LAMBDA {
    Piece piece, before;
    std::memcpy(&piece, reinterpret_cast<const char*>(&v) + index * sizeof(Piece), sizeof(Piece));
    if constexpr (kAdds) {
      std::memcpy(&before, to + index * pitch, sizeof(Piece));
      piece += before;
    }
    std::memcpy(to + index * pitch, &piece, sizeof(Piece));
  });
}

// sum += (a0 + b1) (a1 + b0), or negated, sum += (b1 - a0) (a1 - b0).
template <bool kNegated>
void add_pair(Vec& sum, Vec a0, Vec a1, Vec b0, Vec b1);

// Each lane of a and b holds two bf16.
void add_bf16_products(Vec& sum, Vec a, Vec b);
Halves as_bf16(Vec v);
Vec interleave_as_bf16(Vec first, Vec second);  // one of each in every lane

template <bool kDot>
PYKERNELS_INLINE void add_products(Vec& sum, Vec a, Vec b) {
  if constexpr (kDot) {
    add_bf16_products(sum, a, b);
  } else {
    add_product(sum, a, b);
  }
}

// Each lane of a and b holds two int16, and one of the sums an int32. Sums wrap around.
void add_int16_products(Vec& sum, Vec a, Vec b);
void add_int16_pair(Vec& sum, Vec a0, Vec a1, Vec b0, Vec b1);  // sum += (a0 + b1) . (a1 + b0)
PYKERNELS_INLINE Vec add_int32(Vec a, Vec b) { return (Vec)((Words)a + (Words)b); }
Vec join_low_halves(Vec first, Vec second);        // of their lanes: all of one, then the other's
Vec interleave_low_halves(Vec first, Vec second);  // one of each in every lane

Vec larger_size(Vec a, Vec b);  // max(|a|, |b|)
bool any_at_least(Vec v, Vec least);
bool all_at_least(Vec v, Vec least);

#if defined(__AVX512F__)
template <bool kNegated>
PYKERNELS_INLINE void add_pair(Vec& sum, Vec a0, Vec a1, Vec b0, Vec b1) {
  const Vec first = kNegated ? b1 - a0 : a0 + b1, second = kNegated ? a1 - b0 : a1 + b0;
  add_product(sum, first, second);
}

PYKERNELS_INLINE void add_bf16_products(Vec& sum, Vec a, Vec b) {
  asm volatile("vdpbf16ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
}

PYKERNELS_INLINE Halves as_bf16(Vec v) {
  Halves halves;
  asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(v));
  return halves;
}

// bf16 that the processor rounds. It takes subnormal numbers for zero, as its dot product does.
enum class NativeBFloat16 : uint16_t {};
PYKERNELS_INLINE Vec widen(Halves v, NativeBFloat16) { return widen(v, BFloat16{}); }
PYKERNELS_INLINE Halves narrow(Vec v, NativeBFloat16) { return as_bf16(v); }

PYKERNELS_INLINE Vec interleave_as_bf16(Vec first, Vec second) {
  Vec both;
  asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  const Ints order = vector_of<Ints>([](int lane) { return lane | (kLanes + lane) << 16; });
  return (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)both);
}

PYKERNELS_INLINE void add_int16_products(Vec& sum, Vec a, Vec b) {
  asm volatile("vpdpwssd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
}

// As assembly, or the compiler would broadcast a0 and a1 by way of its integer registers.
PYKERNELS_INLINE void add_int16_pair(Vec& sum, Vec a0, Vec a1, Vec b0, Vec b1) {
  Vec first, second;
  asm volatile("vpaddw %1, %2, %0" : "=v"(first) : "v"(a0), "v"(b1));
  asm volatile("vpaddw %1, %2, %0" : "=v"(second) : "v"(a1), "v"(b0));
  add_int16_products(sum, first, second);
}

PYKERNELS_INLINE Vec join_low_halves(Vec first, Vec second) {
  const Ints order = vector_of<Ints>([](int lane) { return 4 * lane | (4 * lane + 2) << 16; });
  return (Vec)_mm512_permutex2var_epi16((__m512i)first, (__m512i)order, (__m512i)second);
}

PYKERNELS_INLINE Vec interleave_low_halves(Vec first, Vec second) {
  const Ints order = vector_of<Ints>([](int lane) { return 2 * lane | 2 * (kLanes + lane) << 16; });
  return (Vec)_mm512_permutex2var_epi16((__m512i)first, (__m512i)order, (__m512i)second);
}

PYKERNELS_INLINE Vec larger_size(Vec a, Vec b) { return _mm512_range_ps(a, b, 0b1011); }
PYKERNELS_INLINE bool any_at_least(Vec v, Vec least) {
  return _mm512_cmp_ps_mask(v, least, _CMP_GE_OQ) != 0;
}
PYKERNELS_INLINE bool all_at_least(Vec v, Vec least) {
  return _mm512_cmp_ps_mask(v, least, _CMP_NGE_UQ) == 0;
}
#endif

}  // namespace pykernels::cpu
