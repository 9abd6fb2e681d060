#pragma once

#include <arm_neon.h>

// The same names as simd_avx512.h, which explains them.
namespace cleave::cpu::CLEAVE_ISA {

using Floats = float32x4_t;
using Ints = int32x4_t;
inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 32;

template <class Value>
CLEAVE_INLINE Value load_as(const void* at) {
  Value value;
  __builtin_memcpy(&value, at, sizeof value);
  return value;
}

CLEAVE_INLINE Floats splat(float value) { return vdupq_n_f32(value); }
CLEAVE_INLINE Floats load(const void* at) { return load_as<Floats>(at); }
CLEAVE_INLINE void store(void* at, Floats x) { __builtin_memcpy(at, &x, sizeof x); }

CLEAVE_INLINE Floats load_first(const float* at, int count) {
  if (count >= kLanes) return load(at);
  return Floats{count > 0 ? at[0] : 0, count > 1 ? at[1] : 0, count > 2 ? at[2] : 0, 0};
}

CLEAVE_INLINE void store_first(float* at, Floats x, int count) {
  if (count >= kLanes) return store(at, x);
  if (count > 0) at[0] = x[0];
  if (count > 1) at[1] = x[1];
  if (count > 2) at[2] = x[2];
}

CLEAVE_INLINE Floats load_f16(const void* at) { return vcvt_f32_f16(load_as<float16x4_t>(at)); }

CLEAVE_INLINE Floats load_bf16(const void* at) {
  return vreinterpretq_f32_u32(vshll_n_u16(load_as<uint16x4_t>(at), 16));
}

CLEAVE_INLINE Ints load_int8(const void* at) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(load_as<int32_t>(at))))));
}

CLEAVE_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

// Neither fmax nor fmaxnm gives `b` whichever of the two is not a number.
CLEAVE_INLINE Floats max(Floats a, Floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
CLEAVE_INLINE Floats min(Floats a, Floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }

CLEAVE_INLINE Floats round_nearest(Floats x) { return vrndnq_f32(x); }

CLEAVE_INLINE void deinterleave(Floats& a, Floats& b) {
  const Floats evens = vuzp1q_f32(a, b);
  b = vuzp2q_f32(a, b);
  a = evens;
}

CLEAVE_INLINE void interleave(Floats& a, Floats& b) {
  const Floats low = vzip1q_f32(a, b);
  b = vzip2q_f32(a, b);
  a = low;
}

CLEAVE_INLINE float sum_lanes(Floats x) { return vaddvq_f32(x); }
CLEAVE_INLINE float max_lane(Floats x) { return vmaxvq_f32(x); }

CLEAVE_INLINE Ints splat_int(int32_t value) { return vdupq_n_s32(value); }
CLEAVE_INLINE Ints load_ints(const void* at) { return load_as<Ints>(at); }

// Unsigned, so that they may wrap.
CLEAVE_INLINE Ints add_ints(Ints a, Ints b) {
  return vreinterpretq_s32_u32(vreinterpretq_u32_s32(a) + vreinterpretq_u32_s32(b));
}
CLEAVE_INLINE Ints shift_left(Ints x, int bits) {
  return vreinterpretq_s32_u32(vreinterpretq_u32_s32(x) << bits);
}

CLEAVE_INLINE Ints shift_right(Ints x, int bits) { return x >> bits; }
CLEAVE_INLINE Ints bits_of(Floats x) { return vreinterpretq_s32_f32(x); }
CLEAVE_INLINE Floats from_bits(Ints x) { return vreinterpretq_f32_s32(x); }
CLEAVE_INLINE Floats to_floats(Ints x) { return vcvtq_f32_s32(x); }
CLEAVE_INLINE Ints to_ints(Floats x) { return vcvtnq_s32_f32(x); }

CLEAVE_INLINE Floats times_power_of_two(Floats x, Floats power) {
  return x * from_bits(shift_left(add_ints(to_ints(power), splat_int(127)), 23));
}

CLEAVE_INLINE Floats zero_where_below(Floats key, Floats bound, Floats x) {
  return from_bits(bits_of(x) & ~vreinterpretq_s32_u32(vcltq_f32(key, bound)));
}

CLEAVE_INLINE Ints look_up_bytes(const uint8_t* table, Ints indices) {
  return vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_s32(indices)));
}

CLEAVE_INLINE void store_int8(void* at, Floats x) {
  const int16x4_t shorts = vmovn_s32(to_ints(x));
  const int32_t bytes = vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts)))[0];
  __builtin_memcpy(at, &bytes, sizeof bytes);
}

// Products take one operand from any lane of a register, which saves broadcasting it.
#define CLEAVE_OPERANDS_BY_LANE

CLEAVE_INLINE Floats fma_splat(Floats a, Floats same, Floats c) {
  // GCC 12 keeps the broadcast for the intrinsic, if it has several uses.
  asm("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(c) : "w"(a), "w"(same[0]));
  return c;
}

// One load serves four quads.
struct InputQuad {
  int8x16_t four;
  int lane;
};

CLEAVE_INLINE InputQuad input_quad(const int8_t* codes, int quad) {
  return {vld1q_s8(codes + quad / 4 * 16), quad % 4};
}

#if defined(__ARM_FEATURE_MATMUL_INT8)
inline constexpr bool kUnsignedDot = true;

template <int Lane>
CLEAVE_INLINE Ints dot_by_lane(Ints sums, Ints codes, int8x16_t inputs) {
  return vusdotq_laneq_s32(sums, vreinterpretq_u8_s32(codes), inputs, Lane);
}
#else
inline constexpr bool kUnsignedDot = false;

template <int Lane>
CLEAVE_INLINE Ints dot_by_lane(Ints sums, Ints codes, int8x16_t inputs) {
  return vdotq_laneq_s32(sums, vreinterpretq_s8_s32(codes), inputs, Lane);
}
#endif

// sdot reads codes as signed, which changes only those of eight bits.
template <int Bits>
struct CodeDot {
  static constexpr bool kRemovesCentring = Bits == 8 && !kUnsignedDot;
  static constexpr int kBitsAsFast = Bits == 8 || kUnsignedDot ? 8 : 7;
  using Codes = Ints;

  CLEAVE_INLINE static Codes codes(Ints stored) {
    return kRemovesCentring ? stored ^ vreinterpretq_s32_s8(vdupq_n_s8(-128)) : stored;
  }

  CLEAVE_INLINE static Ints start(Ints centring) { return centring; }

  CLEAVE_INLINE static Ints add(Ints sums, Codes codes, InputQuad input) {
    if (input.lane == 0) return dot_by_lane<0>(sums, codes, input.four);
    if (input.lane == 1) return dot_by_lane<1>(sums, codes, input.four);
    if (input.lane == 2) return dot_by_lane<2>(sums, codes, input.four);
    return dot_by_lane<3>(sums, codes, input.four);
  }

  // All the lanes of `inputs` are equal.
  CLEAVE_INLINE static Ints add(Ints sums, Codes codes, Ints inputs) {
    return dot_by_lane<0>(sums, codes, vreinterpretq_s8_s32(inputs));
  }

  CLEAVE_INLINE static Ints finish(Ints sums, Ints /*centring*/) { return sums; }
};

}  // namespace cleave::cpu::CLEAVE_ISA
