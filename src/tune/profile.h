#pragma once

#include <vector>

#include "tune/ceilings.h"
#include "tune/rig.h"

namespace cleave::tune {

struct WorkloadProfile {
  Workload workload;
  int runs = 0;
  Meter meter;  // of the run that took the median time
};

struct Profile {
  Ceilings ceilings;
  std::vector<WorkloadProfile> workloads;
};

// Runs each workload once to warm up, then for `seconds_each`, with the ceilings measured in between.
Profile take_profile(const Setup& setup, const Tuning& tuning, Seconds seconds_each);

}  // namespace cleave::tune
