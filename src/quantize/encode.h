#pragma once

#include <array>
#include <optional>
#include <string>

#include "base/stored_tensor.h"

namespace cleave::quantize {

inline constexpr std::array kEncodable{DType::Q8_0,  DType::Q4_0,  DType::Q4_1,   DType::Q5_0,
                                       DType::Q5_1,  DType::Q2_K,  DType::Q3_K,   DType::Q4_K,
                                       DType::Q5_K,  DType::Q6_K,  DType::IQ4_NL, DType::IQ4_XS,
                                       DType::MXFP4, DType::NVFP4, DType::FP8,    DType::MXFP8};

// A matrix that is to be quantized.
struct Source {
  std::string name;  // for errors
  StoredTensor stored;
};

// These throw, naming the row, for a value that is not finite or that the type cannot reach. The same values
// give the same bytes on every machine.

// FP8 gets one scale for each row. NVFP4 gets `global_scale`, or else the one that suits each row.
void encode_rows(const Source& source, int64_t first, int64_t count, DType dtype, std::byte* out,
                 std::optional<float> global_scale = std::nullopt);

float largest_magnitude(const Source& source);

// NVFP4's global scale: the largest factor that keeps such values within what its groups can hold.
float global_scale_for(float largest);

}  // namespace cleave::quantize
