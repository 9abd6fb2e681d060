#pragma once

// Everything in this folder is compiled once per instruction set, in a namespace of that name. It must
// call no inline function from elsewhere at run time: the linker could keep this copy for portable code too.

#include <cstddef>
#include <cstdint>

#define CLEAVE_INLINE [[gnu::always_inline]] inline
#define CLEAVE_INLINE_LAMBDA __attribute__((always_inline))

// Tiles stay in registers only if their loops disappear.
#define CLEAVE_UNROLL _Pragma("GCC unroll 32")

#if defined(__aarch64__)
#include "device/cpu/isa/simd_neon.h"
#elif defined(__AVX512F__)
#include "device/cpu/isa/simd_avx512.h"
#else
#include "device/cpu/isa/simd_avx2.h"
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#include "device/cpu/isa/vnni_dot.h"
#endif

namespace cleave::cpu::CLEAVE_ISA {

inline constexpr float kInfinity = __builtin_inff();

CLEAVE_INLINE constexpr int lesser(int a, int b) { return a < b ? a : b; }
CLEAVE_INLINE constexpr int greater(int a, int b) { return a > b ? a : b; }

CLEAVE_INLINE Ints splat_word(const void* at) {
  int32_t word = 0;
  __builtin_memcpy(&word, at, sizeof word);
  return splat_int(word);
}

#if !defined(CLEAVE_OPERANDS_BY_LANE)
// All the lanes of `same` are equal.
CLEAVE_INLINE Floats fma_splat(Floats a, Floats same, Floats c) { return fma(a, same, c); }

// Four activations, as CodeDot takes them.
CLEAVE_INLINE Ints input_quad(const int8_t* codes, int quad) { return splat_word(codes + 4 * quad); }
#endif

CLEAVE_INLINE Floats magnitude(Floats x) { return from_bits(bits_of(x) & splat_int(0x7fffffff)); }

// The high 16 bits of each, side by side.
CLEAVE_INLINE Ints high_halves(Ints first, Ints second) {
  return (shift_right(first, 16) & splat_int(0xffff)) | (second & splat_int(-0x10000));
}

// The top byte of each lane. It forms no subnormal float, on which some processors stall: read as a normal
// number, a subnormal code is halfway between its value and the smallest normal one.
CLEAVE_INLINE Floats from_top_e4m3(Ints x) {
  const Floats normal = from_bits(add_ints(shift_right(x, 4) & splat_int(0x07f00000), splat_int(120 << 23)));
  return from_bits(bits_of(min(normal, fma(normal, splat(2), splat(-0x1p-6F)))) | (x & splat_int(INT32_MIN)));
}

// 2^x for x up to 126, by its Taylor series; exactly 0 below -100, which keeps subnormals away.
template <int Degree>
CLEAVE_INLINE Floats exp2(Floats x) {
  constexpr float kTerms[] = {1.0F,           0.693147181F,   0.240226507F,  0.0555041087F,
                              9.61812911e-3F, 1.33335581e-3F, 1.54035304e-4F};
  const Floats whole = round_nearest(x);
  const Floats fraction = x - whole;
  Floats sum = splat(kTerms[Degree]);
  CLEAVE_UNROLL for (int i = Degree - 1; i >= 0; --i) sum = fma(sum, fraction, splat(kTerms[i]));
  return zero_where_below(x, splat(-100), times_power_of_two(sum, whole));
}

}  // namespace cleave::cpu::CLEAVE_ISA
