#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"
#include "plan/model_spec.h"

namespace cleave::quantize {

// Its `find` gives the model's matrices in `dtype`, encoded as they are read, so no other copy is ever held.
// Norms, biases, routers, and matrices that have as few bits already are as stored. The embedding and the
// head get six bits or more. Its `tensors` are the original's.
std::shared_ptr<const Checkpoint> quantized(std::shared_ptr<const Checkpoint> original,
                                            const ModelSpec& model, DType dtype);

// Of the matrices that `quantized` would give, from their shapes alone.
uint64_t quantized_bytes(const ModelSpec& model, DType dtype);

// Logs which types the matrices come to have.
void log_quantized(const Checkpoint& original, const ModelSpec& model, DType dtype);

}  // namespace cleave::quantize
