#pragma once

#include <array>
#include <cstdint>

#include "base/thread_pool.h"
#include "checkpoint/checkpoint.h"
#include "quantize/output_folder.h"

namespace cleave::quantize {

inline constexpr std::array kExportable{DType::FP8, DType::MXFP8, DType::NVFP4};

// Throws unless `config` is that of an unquantized safetensors model. It is null for GGUF.
void check_exportable(const std::string& model, const Json* config);

// Fills `folder` with the model in the compressed-tensors format, a few rows at a time. The embedding, the
// head and the final norm are copied. Returns the bytes of the weights.
uint64_t export_checkpoint(const Checkpoint& checkpoint, DType dtype, uint64_t shard_bytes, ThreadPool& pool,
                           OutputFolder& folder);

}  // namespace cleave::quantize
