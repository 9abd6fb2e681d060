#pragma once

#include <immintrin.h>

// The same names as simd_avx512.h and vnni_dot.h, which explain them.
namespace cleave::cpu::CLEAVE_ISA {

using Floats = __m256;
using Ints = __m256i;
inline constexpr int kLanes = 8;
inline constexpr int kRegisters = 16;

CLEAVE_INLINE Ints first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

CLEAVE_INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
CLEAVE_INLINE Floats load(const void* at) { return _mm256_loadu_ps(static_cast<const float*>(at)); }
CLEAVE_INLINE void store(void* at, Floats x) { _mm256_storeu_ps(static_cast<float*>(at), x); }

// Masked moves are slow on some CPUs, so whole vectors avoid them.
CLEAVE_INLINE Floats load_first(const float* at, int count) {
  return count >= kLanes ? load(at) : _mm256_maskload_ps(at, first_lanes(count));
}

CLEAVE_INLINE void store_first(float* at, Floats x, int count) {
  if (count >= kLanes) return store(at, x);
  _mm256_maskstore_ps(at, first_lanes(count), x);
}

CLEAVE_INLINE Floats load_f16(const void* at) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(at)));
}

CLEAVE_INLINE Floats load_bf16(const void* at) {
  const Ints words = _mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(at)));
  return _mm256_castsi256_ps(_mm256_slli_epi32(words, 16));
}

CLEAVE_INLINE Ints load_int8(const void* at) { return _mm256_cvtepi8_epi32(_mm_loadu_si64(at)); }

CLEAVE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
CLEAVE_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
CLEAVE_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
CLEAVE_INLINE Floats round_nearest(Floats x) { return _mm256_round_ps(x, _MM_FROUND_NO_EXC); }
CLEAVE_INLINE Floats swap_neighbours(Floats x) { return _mm256_permute_ps(x, 0xb1); }

CLEAVE_INLINE void deinterleave(Floats& a, Floats& b) {
  const Floats evens = __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14);
  b = __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15);
  a = evens;
}

CLEAVE_INLINE void interleave(Floats& a, Floats& b) {
  const Floats low = __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
  b = __builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
  a = low;
}

CLEAVE_INLINE Floats times_power_of_two(Floats x, Floats power) {
  const Ints exponent = _mm256_add_epi32(_mm256_cvtps_epi32(power), _mm256_set1_epi32(127));
  return x * _mm256_castsi256_ps(_mm256_slli_epi32(exponent, 23));
}

CLEAVE_INLINE Floats zero_where_below(Floats key, Floats bound, Floats x) {
  return _mm256_and_ps(_mm256_cmp_ps(key, bound, _CMP_NLT_UQ), x);
}

CLEAVE_INLINE float sum_lanes(Floats x) {
  x += _mm256_permute2f128_ps(x, x, 1);
  x += _mm256_permute_ps(x, 0x4e);
  return (x + swap_neighbours(x))[0];
}

CLEAVE_INLINE float max_lane(Floats x) {
  x = max(x, _mm256_permute2f128_ps(x, x, 1));
  x = max(x, _mm256_permute_ps(x, 0x4e));
  return max(x, swap_neighbours(x))[0];
}

CLEAVE_INLINE Ints splat_int(int32_t value) { return _mm256_set1_epi32(value); }
CLEAVE_INLINE Ints load_ints(const void* at) { return _mm256_loadu_si256(static_cast<const Ints*>(at)); }
CLEAVE_INLINE Ints add_ints(Ints a, Ints b) { return _mm256_add_epi32(a, b); }
CLEAVE_INLINE Ints shift_left(Ints x, int bits) { return _mm256_slli_epi32(x, bits); }
CLEAVE_INLINE Ints shift_right(Ints x, int bits) { return _mm256_srai_epi32(x, bits); }
CLEAVE_INLINE Ints bits_of(Floats x) { return _mm256_castps_si256(x); }
CLEAVE_INLINE Floats from_bits(Ints x) { return _mm256_castsi256_ps(x); }
CLEAVE_INLINE Floats to_floats(Ints x) { return _mm256_cvtepi32_ps(x); }
CLEAVE_INLINE Ints to_ints(Floats x) { return _mm256_cvtps_epi32(x); }

CLEAVE_INLINE Ints look_up_bytes(const uint8_t* table, Ints indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), indices);
}

CLEAVE_INLINE void store_int8(void* at, Floats x) {
  const Ints ints = _mm256_cvtps_epi32(x);
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
  _mm_storeu_si64(at, _mm_packs_epi16(shorts, shorts));
}

#if !defined(__AVXVNNI__)
CLEAVE_INLINE Ints widen_pairs(Ints shorts) { return _mm256_madd_epi16(shorts, _mm256_set1_epi16(1)); }

template <int Bits>
struct CodeDot {
  static constexpr bool kRemovesCentring = false;
  using Codes = Ints;

  // A block of 4-bit products cannot overflow 16 bits, so it is widened once, at its end.
  static constexpr bool kNarrow = Bits <= 4;
  static constexpr int kBitsAsFast = kNarrow ? 4 : 7;

  CLEAVE_INLINE static Codes codes(Ints stored) { return stored; }
  CLEAVE_INLINE static Ints start(Ints centring) { return kNarrow ? splat_int(0) : centring; }

  CLEAVE_INLINE static Ints add(Ints sums, Codes codes, Ints inputs) {
    const Ints pairs = _mm256_maddubs_epi16(codes, inputs);
    sums = kNarrow ? _mm256_add_epi16(sums, pairs) : add_ints(sums, widen_pairs(pairs));
    // Stops the compiler from reordering the additions into a tree that does not fit the registers.
    asm("" : "+x"(sums));
    return sums;
  }

  CLEAVE_INLINE static Ints finish(Ints sums, Ints centring) {
    return kNarrow ? add_ints(widen_pairs(sums), centring) : sums;
  }
};

// Two products of full bytes would saturate, so the weight's sign moves onto the activation.
template <>
struct CodeDot<8> {
  static constexpr bool kRemovesCentring = true;
  static constexpr int kBitsAsFast = 8;

  struct Codes {
    Ints magnitudes, signs;
  };

  CLEAVE_INLINE static Codes codes(Ints stored) {
    const Ints values = stored ^ _mm256_set1_epi8(-128);
    return {_mm256_abs_epi8(values), values};
  }

  CLEAVE_INLINE static Ints start(Ints centring) { return centring; }

  CLEAVE_INLINE static Ints add(Ints sums, const Codes& codes, Ints inputs) {
    return CodeDot<7>::add(sums, codes.magnitudes, _mm256_sign_epi8(inputs, codes.signs));
  }

  CLEAVE_INLINE static Ints finish(Ints sums, Ints /*centring*/) { return sums; }
};
#endif

}  // namespace cleave::cpu::CLEAVE_ISA
