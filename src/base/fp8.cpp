#include "base/fp8.h"

#include <algorithm>
#include <array>
#include <limits>

namespace cleave {
namespace {

constexpr float kLargest = 448;
constexpr int kGroup = 32;
constexpr int kScaleBias = 127;

float power_of_two(int exponent) { return std::bit_cast<float>((exponent + kScaleBias) << 23); }

}  // namespace

uint8_t to_fp8(float value) {
  if (std::isnan(value)) return 0x7f;
  const uint32_t sign = std::signbit(value) ? 0x80 : 0;
  const float magnitude = std::min(std::abs(value), kLargest);
  // Next to 2^14 a float's last place is 2^-9, the spacing of the subnormals, so the addition rounds to them.
  if (magnitude < 0x1p-6F) return sign | (std::bit_cast<uint32_t>(magnitude + 0x1p14F) & 15);
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  return sign | (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3));
}

float from_fp8(uint8_t bits) {
  const uint32_t code = bits & 0x7f;
  if (code == 0x7f) return std::numeric_limits<float>::quiet_NaN();
  const float magnitude =
      code < 8 ? static_cast<float>(code) * 0x1p-9F : std::bit_cast<float>((code + (120 << 3)) << 20);
  return bits == code ? magnitude : -magnitude;
}

void encode_mxfp8(const float* values, int count, std::byte* out) {
  for (int first = 0; first < count; first += kGroup) {
    const int end = std::min(count, first + kGroup);
    float largest = 0;
    for (int i = first; i < end; ++i) largest = std::max(largest, std::abs(values[i]));
    // The exponent is rounded up, so that nothing saturates.
    const auto rounded_up = static_cast<int>((std::bit_cast<uint32_t>(largest / kLargest) + 0x7fffff) >> 23);
    const int exponent = std::clamp(rounded_up - kScaleBias, -126, 126);
    const float inverse = power_of_two(-exponent);
    for (int i = first; i < end; ++i) out[i] = std::byte{to_fp8(values[i] * inverse)};
    out[count + first / kGroup] = static_cast<std::byte>(exponent + kScaleBias);
  }
}

void decode_mxfp8(const std::byte* in, int count, float* values) {
  static const auto table = [] {
    std::array<float, 256> all{};
    for (int bits = 0; bits < 256; ++bits) all[bits] = from_fp8(bits);
    return all;
  }();
  for (int i = 0; i < count; ++i) {
    const int exponent = std::to_integer<int>(in[count + i / kGroup]) - kScaleBias;
    values[i] = table[std::to_integer<size_t>(in[i])] * power_of_two(exponent);
  }
}

}  // namespace cleave
