#include "base/quant_block.h"

#include <cstring>

#include "base/error.h"

namespace cleave {
namespace {

template <class Value>
Value take(const uint8_t*& at) {
  Value value;
  std::memcpy(&value, at, sizeof value);
  at += sizeof value;
  return value;
}

// Byte i holds code i in its low half and code Count + i in its high half.
template <int Count>
void split_nibbles(const uint8_t* __restrict bytes, uint8_t* __restrict codes) {
  for (int i = 0; i < Count; ++i) {
    codes[i] = bytes[i] & 15;
    codes[Count + i] = bytes[i] >> 4;
  }
}

void split_small(const uint8_t* at, int bits, bool has_offset, QuantBlock& block) {
  block.scale_f16 = take<uint16_t>(at);
  block.offset_f16 = has_offset ? take<uint16_t>(at) : 0;
  block.zero = has_offset ? 0 : 1 << (bits - 1);
  block.group_values = 32;
  block.group_scales[0] = block.group_offsets[0] = 1;
  if (bits == 8) {
    std::memcpy(block.codes.data(), at, 32);
    for (int i = 0; i < 32; ++i) block.codes[i] ^= 0x80;
    return;
  }
  const uint32_t fifth_bits = bits == 5 ? take<uint32_t>(at) : 0;
  split_nibbles<16>(at, block.codes.data());
  if (bits == 5) {
    for (int i = 0; i < 32; ++i) block.codes[i] |= ((fifth_bits >> i) & 1) << 4;
  }
}

// Eight scales and eight minima of six bits each, in twelve bytes.
void split_six_bit_factors(const std::array<uint8_t, 12>& bytes, QuantBlock& block) {
  for (int g = 0; g < 4; ++g) {
    block.group_scales[g] = static_cast<int8_t>(bytes[g] & 63);
    block.group_offsets[g] = static_cast<int8_t>(-(bytes[4 + g] & 63));
    block.group_scales[4 + g] = static_cast<int8_t>((bytes[8 + g] & 15) | ((bytes[g] >> 6) << 4));
    block.group_offsets[4 + g] = static_cast<int8_t>(-((bytes[8 + g] >> 4) | ((bytes[4 + g] >> 6) << 4)));
  }
}

void split_q4_q5_k(const uint8_t* at, int bits, QuantBlock& block) {
  block.scale_f16 = take<uint16_t>(at);
  block.offset_f16 = take<uint16_t>(at);
  block.zero = 0;
  block.group_values = 32;
  split_six_bit_factors(take<std::array<uint8_t, 12>>(at), block);
  const auto fifth_bits = bits == 5 ? take<std::array<uint8_t, 32>>(at) : std::array<uint8_t, 32>{};
  for (size_t pair = 0; pair < 4; ++pair) split_nibbles<32>(at + 32 * pair, &block.codes[64 * pair]);
  if (bits != 5) return;
  for (int g = 0; g < 8; ++g) {
    const auto mask = static_cast<uint8_t>(1 << g);
    for (int i = 0; i < 32; ++i) block.codes[32 * g + i] |= (fifth_bits[i] & mask) != 0 ? 16 : 0;
  }
}

void split_q6_k(const uint8_t* at, QuantBlock& block) {
  for (size_t half = 0; half < 2; ++half) split_nibbles<64>(at + 64 * half, &block.codes[128 * half]);
  at += 128;
  for (size_t half = 0; half < 2; ++half) {
    const auto high = take<std::array<uint8_t, 32>>(at);
    uint8_t* codes = &block.codes[128 * half];
    for (int i = 0; i < 32; ++i) {
      codes[i] |= (high[i] << 4) & 48;
      codes[32 + i] |= (high[i] << 2) & 48;
      codes[64 + i] |= high[i] & 48;
      codes[96 + i] |= (high[i] >> 2) & 48;
    }
  }
  block.group_scales = take<std::array<int8_t, 16>>(at);
  block.group_offsets = {};
  block.scale_f16 = take<uint16_t>(at);
  block.offset_f16 = 0;
  block.zero = 32;
  block.group_values = 16;
}

}  // namespace

void split_block(DType dtype, const std::byte* stored, QuantBlock& block) {
  const auto* at = reinterpret_cast<const uint8_t*>(stored);
  switch (dtype) {
    case DType::Q8_0:
      return split_small(at, 8, false, block);
    case DType::Q4_0:
      return split_small(at, 4, false, block);
    case DType::Q4_1:
      return split_small(at, 4, true, block);
    case DType::Q5_0:
      return split_small(at, 5, false, block);
    case DType::Q5_1:
      return split_small(at, 5, true, block);
    case DType::Q4_K:
      return split_q4_q5_k(at, 4, block);
    case DType::Q5_K:
      return split_q4_q5_k(at, 5, block);
    case DType::Q6_K:
      return split_q6_k(at, block);
    default:
      fail("{} is not a quantized type", info(dtype).name);
  }
}

}  // namespace cleave
