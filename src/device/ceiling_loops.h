#pragma once

#include <cstddef>
#include <cstdint>

namespace cleave {

// The multiply-adds that products are made of.
enum class Arithmetic : uint8_t { int8, bf16, float32 };
inline constexpr int kArithmetics = 3;

inline constexpr size_t kCeilingOperandBytes = 16 << 10;

// Loops that do one thing only, as fast as one thread can with one instruction set. Each returns or stores a
// sum, so that the compiler must keep it.
struct CeilingLoops {
  // Reads `streams` consecutive runs of `bytes` each, side by side. `bytes` is a multiple of 64.
  float (*read)(const std::byte* data, size_t bytes, int streams);

  // Multiplies kCeilingOperandBytes of operands, `passes` times over, and returns how many multiply-adds that
  // took.
  double (*multiply_add[kArithmetics])(const std::byte* operands, int passes, float* sum);
};

}  // namespace cleave
