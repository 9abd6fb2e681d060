#pragma once

#include <array>
#include <cstdint>

#include "base/dtype.h"

// Safetensors formats keep a matrix's codes, scales and zero points in separate tensors. Reading gathers
// them, without loss, into rows of these blocks, so that the rest of the program sees one kind of tensor.
// Byte j of four-bit codes holds value 2j in its low half and value 2j + 1 in its high half.
namespace cleave {

#pragma pack(push, 1)

// E2M1(code) * (E4M3(scale of its 16 values) * multiplier / divisor)
struct Nvfp4Block {
  float multiplier;
  float divisor;
  std::array<uint8_t, 16> scales;
  std::array<uint8_t, 128> codes;
};

// (code - 8) * scale
struct Int4Bf16Block {
  uint16_t scale_bf16;
  std::array<uint8_t, 16> codes;
};

// (code - zero) * scale
template <int Values>
struct Int4Block {
  float scale;
  uint8_t zero;
  std::array<uint8_t, Values / 2> codes;
};

// E4M3(code) * scale
struct Fp8Block {
  float scale;
  std::array<uint8_t, 128> codes;
};

// E4M3(code) * 2^(exponent - 127)
struct Mxfp8Block {
  uint8_t exponent;
  std::array<uint8_t, 32> codes;
};

#pragma pack(pop)

static_assert(sizeof(Nvfp4Block) == info(DType::NVFP4).block_bytes);
static_assert(sizeof(Int4Bf16Block) == info(DType::INT4_BF16).block_bytes);
static_assert(sizeof(Int4Block<32>) == info(DType::INT4_32).block_bytes);
static_assert(sizeof(Int4Block<128>) == info(DType::INT4_128).block_bytes);
static_assert(sizeof(Fp8Block) == info(DType::FP8).block_bytes);
static_assert(sizeof(Mxfp8Block) == info(DType::MXFP8).block_bytes);

}  // namespace cleave
