#pragma once

#include <array>
#include <cstdint>

#include "base/dtype.h"

// What the quantized types have in common. A block has a scale, and perhaps an offset. Each of its groups may
// have a factor for either:
//   value = scale * group's factor * (what the code stands for) + offset * group's offset factor
namespace cleave {

enum class CodeKind : uint8_t {
  centred,     // code - 2^(bits - 1)
  offset,      // the code itself; the block has an offset
  zero_point,  // code - the block's zero point
  iq4,         // kIq4Levels[code]
  e2m1,        // kTwiceE2m1[code]
  e4m3,
};

enum class ScaleKind : uint8_t { f16, bf16, f32 };
enum class FactorKind : uint8_t { none, int8, e4m3 };

inline constexpr std::array<int8_t, 16> kIq4Levels{-127, -104, -83, -65, -49, -35, -22, -10,
                                                   1,    13,   25,  38,  53,  69,  89,  113};
inline constexpr std::array<int8_t, 16> kTwiceE2m1{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

struct QuantScheme {
  int bits;
  CodeKind codes;
  ScaleKind scale = ScaleKind::f16;
  FactorKind factor = FactorKind::none;
  int group_values = 32;
};

constexpr QuantScheme quant_scheme(DType dtype) {
  using enum CodeKind;
  using enum ScaleKind;
  switch (dtype) {
    case DType::Q4_0:
      return {4, centred};
    case DType::Q4_1:
      return {4, offset};
    case DType::Q5_0:
      return {5, centred};
    case DType::Q5_1:
      return {5, offset};
    case DType::Q2_K:
      return {2, offset, f16, FactorKind::int8, 16};
    case DType::Q3_K:
      return {3, centred, f16, FactorKind::int8, 16};
    case DType::Q4_K:
      return {4, offset, f16, FactorKind::int8};
    case DType::Q5_K:
      return {5, offset, f16, FactorKind::int8};
    case DType::Q6_K:
      return {6, centred, f16, FactorKind::int8, 16};
    case DType::IQ4_NL:
      return {4, iq4};
    case DType::IQ4_XS:
      return {4, iq4, f16, FactorKind::int8};
    case DType::MXFP4:
      return {4, e2m1, bf16};
    case DType::NVFP4:
      return {4, e2m1, f32, FactorKind::e4m3, 16};
    case DType::INT4_BF16:
      return {4, centred, bf16};
    case DType::INT4_32:
    case DType::INT4_128:
      return {4, zero_point, f32};
    case DType::FP8:
      return {8, e4m3, f32};
    case DType::MXFP8:
      return {8, e4m3, bf16};
    default:
      return {8, centred};
  }
}

}  // namespace cleave
