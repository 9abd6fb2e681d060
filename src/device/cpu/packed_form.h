#pragma once

#include <cstdint>

#include "base/dtype.h"

// How weights lie in memory for the vector kernels, on every instruction set.
//
// A matrix is cut into panels of 32 rows, one after another. Inside a panel each row keeps its own vector
// lane and the columns follow in order, so a product needs no sum across lanes.
//
// F32 and F16 panels hold one column after another, and BF16 panels one pair of columns after another.
// A quantized panel holds, for each stored block of 32 or 256 columns:
//   F16 scales[32]; F16 offsets[32] if the type has them; then for each 32 columns
//     int8 factors[2][32], in the 256-column types: scale and offset, or the scales of the two halves
//     `bits` slices of uint8[32][4]
// Four columns make a quad. An 8-bit slice is one quad. Otherwise slice j < 4 has the low four bits of
// quads 2j and 2j + 1, and the remaining slices have the high bits of all the quads, in order from bit 0.
namespace cleave::cpu {

inline constexpr int kPanelRows = 32;
inline constexpr int kBlockCols = 32;
inline constexpr int kSliceBytes = 4 * kPanelRows;
inline constexpr int kFactorBytes = 2 * kPanelRows;

struct QuantForm {
  int bits;
  bool has_offset;  // otherwise codes are centred on 2^(bits - 1)
  int blocks;       // of 32 columns, under one F16 scale
  int groups;       // separately scaled parts of each 32 columns

  constexpr int header_bytes() const { return (has_offset ? 2 : 1) * kFactorBytes; }
  constexpr int factor_bytes() const { return blocks > 1 ? kFactorBytes : 0; }
  constexpr int block_bytes() const { return factor_bytes() + bits * kSliceBytes; }
  constexpr int run_bytes() const { return header_bytes() + blocks * block_bytes(); }
};

constexpr QuantForm quant_form(DType dtype) {
  switch (dtype) {
    case DType::Q4_0:
      return {4, false, 1, 1};
    case DType::Q4_1:
      return {4, true, 1, 1};
    case DType::Q5_0:
      return {5, false, 1, 1};
    case DType::Q5_1:
      return {5, true, 1, 1};
    case DType::Q4_K:
      return {4, true, 8, 1};
    case DType::Q5_K:
      return {5, true, 8, 1};
    case DType::Q6_K:
      return {6, false, 8, 2};
    default:
      return {8, false, 1, 1};
  }
}

// 32 activations, as quantized weights meet them.
struct InputBlock {
  int8_t codes[kBlockCols];
  float scale;
  float sum;  // of the values that the codes stand for; multiplies the weights' offset
  // -128 times the sum of all the codes, and of the first 16: they undo the centring of the weights' codes.
  int32_t centring;
  int32_t first_half_centring;
};

}  // namespace cleave::cpu
