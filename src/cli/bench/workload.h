#pragma once

#include <optional>
#include <vector>

#include "cli/bench/target.h"

namespace cleave::bench {

struct Workload {
  int requests = 0;
  int concurrency = 0;
  std::optional<double> rate;  // requests a second; without, each starts as soon as another has ended
  int input_len = 0;
  int output_len = 0;
  int warmup = 0;
  int seed = 0;
};

struct Run {
  double seconds = 0;
  std::vector<Sample> samples;  // in the order sent
};

// Throws if a warm-up request fails.
Run run_workload(const Target& target, const Workload& workload);

}  // namespace cleave::bench
