#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/dtype.h"

namespace cleave {

// One stored block of any quantized type, taken apart without loss. With g = i / group_values:
//   value[i] = scale * group_scales[g] * (codes[i] - zero) + offset * group_offsets[g]
// Types with one scale a block have a single group whose factors are 1.
struct QuantBlock {
  std::array<uint8_t, 256> codes;
  std::array<int8_t, 16> group_scales;
  std::array<int8_t, 16> group_offsets;
  uint16_t scale_f16;
  uint16_t offset_f16;
  int zero;
  int group_values;
};

void split_block(DType dtype, const std::byte* stored, QuantBlock& block);

}  // namespace cleave
