#include "device/cache_codes.h"

#include <algorithm>
#include <array>

#include "base/fp8.h"
#include "base/numbers.h"

namespace cleave {

uint16_t encode_cache_block(CacheFormat format, const float* values, int count, uint8_t* codes) {
  std::array<float, kCacheBlockValues> bounded{};
  // Magnitudes are ordered as their bits are, and integers vectorise.
  int32_t largest_bits = std::bit_cast<int32_t>(1e-30F);
  for (int i = 0; i < count; ++i) {
    const auto bits = std::bit_cast<int32_t>(values[i]);
    const int32_t magnitude = std::min(bits & INT32_MAX, std::bit_cast<int32_t>(3e38F));
    bounded[i] = std::bit_cast<float>(magnitude | (bits & INT32_MIN));
    largest_bits = std::max(largest_bits, magnitude);
  }
  const float exact_scale =
      std::bit_cast<float>(largest_bits) / (format == CacheFormat::q8_0 ? 127.0F : 448.0F);
  // Rounded up, so that no code overflows.
  const auto scale = static_cast<uint16_t>((std::bit_cast<uint32_t>(exact_scale) + 0xffff) >> 16);
  const float inverse = 1 / from_bf16(scale);
  if (format == CacheFormat::fp8) {
    for (int i = 0; i < count; ++i) codes[i] = to_fp8(bounded[i] * inverse);
  } else {
    // Next to 1.5 * 2^23 a float's last place is 1, so the addition leaves the nearest integer in the low
    // bits.
    for (int i = 0; i < count; ++i) codes[i] = std::bit_cast<uint32_t>(bounded[i] * inverse + 0x1.8p23F);
  }
  return scale;
}

float decode_cache_value(CacheFormat format, uint8_t code, uint16_t scale_bf16) {
  const float level =
      format == CacheFormat::fp8 ? from_fp8(code) : static_cast<float>(static_cast<int8_t>(code));
  return level * from_bf16(scale_bf16);
}

}  // namespace cleave
