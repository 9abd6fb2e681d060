#include "base/dtype.h"

#include <algorithm>
#include <cstring>

#include "base/numbers.h"
#include "base/quant_block.h"

namespace cleave {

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
      const auto count = static_cast<int>(std::min<int64_t>(info(dtype).block_values, values - first));
      decode_block(quant_scheme(dtype), block, count, out + first);
    }
  }
}

}  // namespace cleave
