#pragma once

#include <cstdint>

#include "engine/engine.h"
#include "plan/state_spec.h"

// What fits in memory. `available_bytes` is what the process could take before it loaded the weights.
namespace cleave {

// Throws, with the figures, unless the weights fit with room to work in.
void check_weights_fit(uint64_t weight_bytes, uint64_t available_bytes);

// The cap on the cache: the one asked for, or half of what the weights leave.
uint64_t cache_budget(const EngineOptions& options, uint64_t left_bytes);

// The context that is asked for, or else the model's. Throws if it is longer than the model's.
int wanted_context(const EngineOptions& options, int max_positions);

// As much of `wanted` as one sequence can reach in the cache. Throws rather than lower an explicit setting.
int fitting_context(const EngineOptions& options, int wanted, const StateSpec& state, uint64_t budget_bytes);

}  // namespace cleave
