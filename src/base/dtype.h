#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace cleave {

// How a tensor's numbers are stored.
enum class DType : uint8_t {
  F32,
  F16,
  BF16,
  // GGUF's blocks.
  Q8_0,
  Q4_0,
  Q4_1,
  Q5_0,
  Q5_1,
  Q2_K,
  Q3_K,
  Q4_K,
  Q5_K,
  Q6_K,
  IQ4_NL,
  IQ4_XS,
  MXFP4,
  // The blocks of gathered_blocks.h.
  NVFP4,
  INT4_BF16,
  INT4_32,
  INT4_128,
  FP8,
  MXFP8,
};

struct DTypeInfo {
  DType dtype;
  std::string_view name;
  int block_values;
  int block_bytes;
};

inline constexpr std::array<DTypeInfo, 22> kDTypes{{
    {DType::F32, "F32", 1, 4},           {DType::F16, "F16", 1, 2},
    {DType::BF16, "BF16", 1, 2},         {DType::Q8_0, "Q8_0", 32, 34},
    {DType::Q4_0, "Q4_0", 32, 18},       {DType::Q4_1, "Q4_1", 32, 20},
    {DType::Q5_0, "Q5_0", 32, 22},       {DType::Q5_1, "Q5_1", 32, 24},
    {DType::Q2_K, "Q2_K", 256, 84},      {DType::Q3_K, "Q3_K", 256, 110},
    {DType::Q4_K, "Q4_K", 256, 144},     {DType::Q5_K, "Q5_K", 256, 176},
    {DType::Q6_K, "Q6_K", 256, 210},     {DType::IQ4_NL, "IQ4_NL", 32, 18},
    {DType::IQ4_XS, "IQ4_XS", 256, 136}, {DType::MXFP4, "MXFP4", 32, 17},
    {DType::NVFP4, "NVFP4", 256, 152},   {DType::INT4_BF16, "INT4_BF16", 32, 18},
    {DType::INT4_32, "INT4_32", 32, 21}, {DType::INT4_128, "INT4_128", 128, 69},
    {DType::FP8, "FP8", 128, 132},       {DType::MXFP8, "MXFP8", 32, 33},
}};

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }

constexpr bool is_quantized(DType dtype) { return info(dtype).block_values > 1; }

// No file holds these types as they are.
constexpr bool is_gathered(DType dtype) { return dtype >= DType::NVFP4; }

// Of one row. Its last block may be partly used, and then has zero bytes for the rest.
constexpr int64_t stored_bytes(DType dtype, int64_t values) {
  return (values + info(dtype).block_values - 1) / info(dtype).block_values * info(dtype).block_bytes;
}

// One row, or the start of one.
void decode(DType dtype, const std::byte* stored, int64_t values, float* out);

}  // namespace cleave
