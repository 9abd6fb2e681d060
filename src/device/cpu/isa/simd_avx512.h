#pragma once

#include <immintrin.h>

namespace cleave::cpu::CLEAVE_ISA {

using Floats = __m512;
using Ints = __m512i;
inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;

// `count` may be anything: below 1 selects no lane, above kLanes all.
CLEAVE_INLINE __mmask16 first_lanes(int count) {
  if (count >= kLanes) return 0xffff;
  return count <= 0 ? 0 : (1U << count) - 1;
}

CLEAVE_INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
CLEAVE_INLINE Floats load(const void* at) { return _mm512_loadu_ps(at); }
CLEAVE_INLINE Floats load_first(const float* at, int count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), at);
}
CLEAVE_INLINE void store(void* at, Floats x) { _mm512_storeu_ps(at, x); }
CLEAVE_INLINE void store_first(float* at, Floats x, int count) {
  _mm512_mask_storeu_ps(at, first_lanes(count), x);
}

CLEAVE_INLINE Floats load_f16(const void* at) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(at)));
}

CLEAVE_INLINE Floats load_bf16(const void* at) {
  const Ints words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(static_cast<const __m256i*>(at)));
  return _mm512_castsi512_ps(_mm512_slli_epi32(words, 16));
}

CLEAVE_INLINE Ints load_int8(const void* at) {
  return _mm512_cvtepi8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(at)));
}

CLEAVE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// Both give `b` if either is not a number.
CLEAVE_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
CLEAVE_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }

CLEAVE_INLINE Floats round_nearest(Floats x) { return _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC); }
CLEAVE_INLINE Floats times_power_of_two(Floats x, Floats power) { return _mm512_scalef_ps(x, power); }

// From two vectors of consecutive values to their even and their odd ones, and back.
CLEAVE_INLINE void deinterleave(Floats& a, Floats& b) {
  const Floats evens =
      __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
  b = __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
  a = evens;
}

CLEAVE_INLINE void interleave(Floats& a, Floats& b) {
  const Floats low = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  b = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
  a = low;
}

CLEAVE_INLINE Floats zero_where_below(Floats key, Floats bound, Floats x) {
  return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(key, bound, _CMP_NLT_UQ), x);
}

CLEAVE_INLINE float sum_lanes(Floats x) { return _mm512_reduce_add_ps(x); }
CLEAVE_INLINE float max_lane(Floats x) { return _mm512_reduce_max_ps(x); }

CLEAVE_INLINE Ints splat_int(int32_t value) { return _mm512_set1_epi32(value); }
CLEAVE_INLINE Ints load_ints(const void* at) { return _mm512_loadu_si512(at); }
CLEAVE_INLINE Ints add_ints(Ints a, Ints b) { return _mm512_add_epi32(a, b); }
CLEAVE_INLINE Ints shift_left(Ints x, int bits) { return _mm512_slli_epi32(x, bits); }
CLEAVE_INLINE Ints shift_right(Ints x, int bits) { return _mm512_srai_epi32(x, bits); }
CLEAVE_INLINE Ints bits_of(Floats x) { return _mm512_castps_si512(x); }
CLEAVE_INLINE Floats from_bits(Ints x) { return _mm512_castsi512_ps(x); }
CLEAVE_INLINE Floats to_floats(Ints x) { return _mm512_cvtepi32_ps(x); }

// To nearest. Unlike a cast, it is defined for a value that is not a number.
CLEAVE_INLINE Ints to_ints(Floats x) { return _mm512_cvtps_epi32(x); }

// Each byte of `indices` is below 16.
CLEAVE_INLINE Ints look_up_bytes(const uint8_t* table, Ints indices) {
  return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_epi8(table)), indices);
}

// `x` holds whole numbers that fit.
CLEAVE_INLINE void store_int8(void* at, Floats x) {
  _mm_storeu_si128(static_cast<__m128i*>(at), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(x)));
}

#if defined(__AVX512BF16__)
#define CLEAVE_NATIVE_BF16

CLEAVE_INLINE void store_bf16(void* at, Floats low, Floats high) {
  _mm512_storeu_si512(at, reinterpret_cast<Ints>(_mm512_cvtne2ps_pbh(high, low)));
}

// The high or the low byte of each 16 bits. A subnormal becomes a normal number, so it has its own addend.
CLEAVE_INLINE Floats e4m3_pairs_to_bf16(Ints bytes, bool high) {
  const Ints fields = _mm512_srai_epi16(high ? bytes : _mm512_slli_epi16(bytes, 8), 4) &
                      _mm512_set1_epi16(static_cast<int16_t>(0x87f0));
  const Ints subnormal_addends =
      _mm512_castsi128_si512(_mm_setr_epi16(0, 0x3af0, 0x3b60, 0x3b90, 0x3bc0, 0x3bd0, 0x3be0, 0x3bf0));
  const Ints addends = _mm512_mask_permutexvar_epi16(
      _mm512_set1_epi16(120 << 7), _mm512_testn_epi16_mask(fields, _mm512_set1_epi16(0x0780)),
      _mm512_srli_epi16(fields, 4), subnormal_addends);
  return from_bits(_mm512_add_epi16(fields, addends));
}

CLEAVE_INLINE Floats dot_bf16(Floats sums, Floats pairs, Floats other_pairs) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(pairs), "v"(other_pairs));
  return sums;
}
#endif

}  // namespace cleave::cpu::CLEAVE_ISA
