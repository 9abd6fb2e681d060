#pragma once

// For both widths of x86 vector; simd.h includes it after the one that defines Ints.
namespace cleave::cpu::CLEAVE_ISA {

// Sums of products of four unsigned weight codes and four signed activations, in each lane.
template <int Bits>
struct CodeDot {
  static constexpr bool kRemovesCentring = false;
  static constexpr int kBitsAsFast = 8;  // the widest codes that cost no more than these
  using Codes = Ints;

  CLEAVE_INLINE static Codes codes(Ints stored) { return stored; }
  CLEAVE_INLINE static Ints start(Ints centring) { return centring; }

  CLEAVE_INLINE static Ints add(Ints sums, Codes codes, Ints inputs) {
    // GCC 12 copies the accumulator around the intrinsic.
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(inputs));
#endif
    return sums;
  }

  CLEAVE_INLINE static Ints finish(Ints sums, Ints /*centring*/) { return sums; }
};

}  // namespace cleave::cpu::CLEAVE_ISA
