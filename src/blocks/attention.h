#pragma once

#include "blocks/mixer.h"

namespace cleave {

std::unique_ptr<Mixer> load_block(const AttentionSpec& spec, WeightLoader& loader, StateSpec& state);

}  // namespace cleave
