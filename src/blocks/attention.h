#pragma once

#include "blocks/mixer.h"

namespace cleave {

StateKind state_of(const AttentionSpec& spec);

std::unique_ptr<Mixer> load_block(const AttentionSpec& spec, WeightLoader& loader, StateSpec& state);

}  // namespace cleave
