#include "base/dtype.h"

#include <cstring>

#include "base/numbers.h"
#include "base/quant_block.h"

namespace cleave {
namespace {

void decode_block(const QuantBlock& block, int values, float* out) {
  for (int first = 0, g = 0; first < values; first += block.group_values, ++g) {
    const float scale = from_f16(block.scale_f16) * static_cast<float>(block.group_scales[g]);
    const float offset = from_f16(block.offset_f16) * static_cast<float>(block.group_offsets[g]);
    for (int i = first; i < first + block.group_values; ++i) {
      out[i] = scale * static_cast<float>(block.codes[i] - block.zero) + offset;
    }
  }
}

}  // namespace

void decode(DType dtype, const std::byte* stored, int64_t values, float* out) {
  if (dtype == DType::F32) {
    std::memcpy(out, stored, values * sizeof(float));
  } else if (!is_quantized(dtype)) {
    for (int64_t i = 0; i < values; ++i) {
      uint16_t bits = 0;
      std::memcpy(&bits, stored + 2 * i, 2);
      out[i] = dtype == DType::F16 ? from_f16(bits) : from_bf16(bits);
    }
  } else {
    QuantBlock block;
    for (int64_t first = 0; first < values; first += info(dtype).block_values) {
      split_block(dtype, stored + stored_bytes(dtype, first), block);
      decode_block(block, info(dtype).block_values, out + first);
    }
  }
}

}  // namespace cleave
