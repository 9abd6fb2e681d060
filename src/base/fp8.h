#pragma once

#include <cstddef>
#include <cstdint>

#include "base/numbers.h"

namespace cleave {

// E4M3, without infinities. To nearest, ties to even; beyond 448 it saturates.
uint8_t to_fp8(float value);
float from_fp8(uint8_t bits);

// A row as E4M3 codes, followed by one power-of-two scale for each 32 of them.
constexpr size_t mxfp8_bytes(int values) { return values + ceil_div(values, 32); }
void encode_mxfp8(const float* values, int count, std::byte* out);
void decode_mxfp8(const std::byte* in, int count, float* values);

}  // namespace cleave
