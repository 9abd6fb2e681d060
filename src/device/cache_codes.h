#pragma once

#include <cstdint>

#include "plan/state_spec.h"

// The numbers of the 8-bit cache formats, which are the same on every back end.
namespace cleave {

inline constexpr int kCacheBlockValues = 32;

// Up to kCacheBlockValues values. Returns their scale, as BF16. Every result is finite, whatever the values.
uint16_t encode_cache_block(CacheFormat format, const float* values, int count, uint8_t* codes);

float decode_cache_value(CacheFormat format, uint8_t code, uint16_t scale_bf16);

}  // namespace cleave
