#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace cleave {

// How a checkpoint stores a tensor's numbers.
enum class DType : uint8_t { F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K };

struct DTypeInfo {
  DType dtype;
  std::string_view name;
  int block_values;
  int block_bytes;
};

inline constexpr std::array<DTypeInfo, 11> kDTypes{{
    {DType::F32, "F32", 1, 4},
    {DType::F16, "F16", 1, 2},
    {DType::BF16, "BF16", 1, 2},
    {DType::Q8_0, "Q8_0", 32, 34},
    {DType::Q4_0, "Q4_0", 32, 18},
    {DType::Q4_1, "Q4_1", 32, 20},
    {DType::Q5_0, "Q5_0", 32, 22},
    {DType::Q5_1, "Q5_1", 32, 24},
    {DType::Q4_K, "Q4_K", 256, 144},
    {DType::Q5_K, "Q5_K", 256, 176},
    {DType::Q6_K, "Q6_K", 256, 210},
}};

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }

constexpr bool is_quantized(DType dtype) { return info(dtype).block_values > 1; }

// `values` is a multiple of the type's block.
constexpr int64_t stored_bytes(DType dtype, int64_t values) {
  return values / info(dtype).block_values * info(dtype).block_bytes;
}

void decode(DType dtype, const std::byte* stored, int64_t values, float* out);

}  // namespace cleave
