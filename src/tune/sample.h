#pragma once

#include <cstdint>

#include "cluster/clock.h"

namespace cleave::tune {

// One run of one workload.
struct Sample {
  Seconds seconds = 0;
  uint64_t digest = 0;  // of every logit and every sampled token
};

}  // namespace cleave::tune
