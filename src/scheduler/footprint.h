#pragma once

#include <cstdint>

#include "plan/state_spec.h"

// How much state one sequence needs. A block is a run of kPageTokens positions.
namespace cleave {

// The first entry of its page table that the token at `position` reads.
int first_live_block(const StateKind& kind, int position);

// The most bytes that a sequence holds at once on its way from `position` to `length` tokens.
uint64_t peak_bytes(const StateSpec& spec, int position, int length, int chunk_tokens);

// The most tokens, up to `limit`, that one sequence can reach within the budget.
int longest_sequence(const StateSpec& spec, uint64_t budget_bytes, int chunk_tokens, int limit);

}  // namespace cleave
