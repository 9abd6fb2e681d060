#pragma once

#include <cstdint>

#include "base/quant_scheme.h"

// How weights lie in memory for the vector kernels, on every instruction set.
//
// A matrix is cut into panels of 32 rows, one after another. Inside a panel each row keeps its own vector
// lane and the columns follow in order, so a product needs no sum across lanes.
//
// F32 and F16 panels hold one column after another, and BF16 panels one pair of columns after another.
// A quantized panel holds one run for each stored block:
//   scales[32]; then F16 offsets[32], or zero points as F16, if the type has them; then for each 32 columns
//     factors[2][32], if the type has them: scale and offset, or the scales of the two halves. With both
//       halves and offsets, each byte holds a scale in its low four bits and a negated offset in its high.
//     `bits` slices of uint8[32][4]
// Four columns make a quad. An 8-bit slice is one quad. Narrower codes are cut into planes of four, two and
// one bit, lowest first; a plane's slices hold the quads in order, from bit 0 of each byte.
namespace cleave::cpu {

inline constexpr int kPanelRows = 32;
inline constexpr int kBlockCols = 32;
inline constexpr int kBlockQuads = kBlockCols / 4;
inline constexpr int kSliceBytes = 4 * kPanelRows;

struct QuantForm : QuantScheme {
  int blocks;  // of 32 columns, in a run

  constexpr int groups() const { return kBlockCols / group_values; }
  constexpr bool has_offset() const { return codes == CodeKind::offset || codes == CodeKind::zero_point; }

  constexpr int scale_bytes() const { return scale == ScaleKind::f32 ? 4 : 2; }
  constexpr int header_bytes() const { return kPanelRows * (scale_bytes() + (has_offset() ? 2 : 0)); }
  constexpr int factor_bytes() const { return factor == FactorKind::none ? 0 : 2 * kPanelRows; }
  constexpr int block_bytes() const { return factor_bytes() + bits * kSliceBytes; }
  constexpr int run_bytes() const { return header_bytes() + blocks * block_bytes(); }

  // The two planes; the second may be empty.
  constexpr int low_bits() const { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }
  constexpr int high_bits() const { return bits - low_bits(); }
};

constexpr QuantForm quant_form(DType dtype) {
  return {quant_scheme(dtype), info(dtype).block_values / kBlockCols};
}

// An E4M3 quad holds its columns in this order, so that each half of the bytes is a pair of neighbours.
[[gnu::always_inline]] constexpr int fp8_byte(int column) { return column % 2 * 2 + column / 2; }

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
