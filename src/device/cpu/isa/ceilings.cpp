#include "device/cpu/isa/float_tile.h"
#include "device/cpu/isa/parts.h"

// What the other kernels are measured against.
namespace cleave::cpu::CLEAVE_ISA {
namespace {

constexpr int kLineBytes = 64;
constexpr int kVectorBytes = 4 * kLanes;

// Enough independent sums to hide an instruction's latency, and few enough to stay in registers.
constexpr int kRows = kRegisters == 32 ? 6 : 5;
constexpr int kColumns = kRegisters == 32 ? 4 : 2;
constexpr int kStepBytes = (kRows + kColumns) * kVectorBytes;
constexpr int kSteps = kCeilingOperandBytes / kStepBytes;

float read(const std::byte* data, size_t bytes, int streams) {
  constexpr int kAhead = 1024;
  Ints sum = splat_int(0);
  for (size_t at = 0; at < bytes; at += kLineBytes) {
    for (int stream = 0; stream < streams; ++stream) {
      const std::byte* line = data + stream * bytes + at;
      __builtin_prefetch(line + kAhead, 0, 2);
      // One load brings in the whole line.
      sum = add_ints(sum, load_ints(line));
    }
  }
  return sum_lanes(to_floats(sum));
}

template <class Steps>
struct FloatSums {
  static constexpr int kPerLane = Steps::kCols / Steps::kParts;

  CLEAVE_INLINE static Floats start() { return splat(0); }
  CLEAVE_INLINE static Floats weights(const std::byte* at) { return Steps::part(at, 0); }
  CLEAVE_INLINE static Floats add(Floats sums, Floats weights, const std::byte* input) {
    return Steps::add(sums, weights, load(input));
  }
  CLEAVE_INLINE static Floats finish(Floats sums) { return sums; }
};

// Of 4-bit codes, which no instruction set multiplies more slowly than wider ones.
struct CodeSums {
  using Dot = CodeDot<4>;
  static constexpr int kPerLane = 4;

  CLEAVE_INLINE static Ints start() { return Dot::start(splat_int(0)); }
  CLEAVE_INLINE static Dot::Codes weights(const std::byte* at) { return Dot::codes(load_ints(at)); }
  CLEAVE_INLINE static Ints add(Ints sums, Dot::Codes codes, const std::byte* input) {
    return Dot::add(sums, codes, load_ints(input));
  }
  CLEAVE_INLINE static Floats finish(Ints sums) { return to_floats(Dot::finish(sums, splat_int(0))); }
};

#if defined(__ARM_FEATURE_MATMUL_INT8)
// As in pair_products.h.
struct FastestCodeSums : CodeSums {
  static constexpr int kPerLane = 8;

  CLEAVE_INLINE static Ints add(Ints sums, Ints codes, const std::byte* input) {
    return vmmlaq_s32(sums, load_as<int8x16_t>(input), vreinterpretq_s8_s32(codes));
  }
};
#else
using FastestCodeSums = CodeSums;
#endif

template <class Sums>
double multiply_add(const std::byte* operands, int passes, float* sum) {
  decltype(Sums::start()) sums[kRows * kColumns];
  CLEAVE_UNROLL for (int i = 0; i < kRows * kColumns; ++i) sums[i] = Sums::start();
  for (int pass = 0; pass < passes; ++pass) {
    for (const std::byte* at = operands; at < operands + kSteps * kStepBytes; at += kStepBytes) {
      CLEAVE_UNROLL for (int i = 0; i < kRows * kColumns; ++i) {
        sums[i] = Sums::add(sums[i], Sums::weights(at + i % kColumns * kVectorBytes),
                            at + (kColumns + i / kColumns) * kVectorBytes);
      }
    }
  }
  Floats total = splat(0);
  CLEAVE_UNROLL for (int i = 0; i < kRows * kColumns; ++i) total = total + Sums::finish(sums[i]);
  *sum = sum_lanes(total);
  return static_cast<double>(passes) * kSteps * kRows * kColumns * kLanes * Sums::kPerLane;
}

}  // namespace

void add_ceilings(Kernels& kernels) {
  kernels.ceilings = {
      read,
      {multiply_add<FastestCodeSums>, multiply_add<FloatSums<Bf16Steps>>, multiply_add<FloatSums<F32Steps>>}};
}

}  // namespace cleave::cpu::CLEAVE_ISA
