#pragma once

#include "checkpoint/settings.h"
#include "plan/model_spec.h"

namespace cleave {

struct PositionEncoding {
  RopeSpec rope;
  int max_positions = 0;  // the trained length, or more where scaling stretches it
};

// From `rope_parameters` (transformers 5), or `rope_theta` and `rope_scaling` (transformers 4).
PositionEncoding rope_from_config(const Settings& config, int head_size);

// From an architecture's `rope.*` keys.
PositionEncoding rope_from_gguf(const Settings& config, int head_size);

}  // namespace cleave
