#pragma once

#include <cstddef>
#include <span>

#include "base/quant_block.h"

namespace cleave::quantize {

// The block of one of GGUF's types that comes near to `values`. Throws if its scales cannot reach them.
void fit_block(DType dtype, std::span<const float> values, QuantBlock& block);

// The inverse of split_block, for GGUF's types.
void join_block(DType dtype, const QuantBlock& block, std::byte* stored);

}  // namespace cleave::quantize
