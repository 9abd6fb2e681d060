#pragma once

#include <cstddef>
#include <span>

#include "engine/engine.h"

namespace cleave {

inline constexpr int kMaxAlternatives = 20;  // logprobs beside each token
inline constexpr size_t kMaxStopStrings = 256;
inline constexpr size_t kMaxStopBytes = 16384;  // of all a request's stop strings together

// Throws InvalidRequest unless the model can serve the request as it is asked for. `end_tokens` are those
// that the engine will add to its stop tokens.
void validate(const Request& request, const ModelInfo& model, std::span<const TokenId> end_tokens);

}  // namespace cleave
