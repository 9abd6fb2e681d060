#pragma once

#include <string>
#include <vector>

#include "cli/bench/workload.h"

namespace cleave::bench {

struct Latency {
  const char* key;
  const char* title;
  std::vector<double> milliseconds;  // sorted
};

struct Failure {
  int request = 0;
  std::string error;
};

// Every figure is of the requests that succeeded, over the time of the whole run.
struct Summary {
  double seconds = 0;
  int succeeded = 0;
  Usage tokens;
  std::vector<Latency> latencies;
  std::vector<Failure> failures;
  std::vector<std::string> warnings;  // reasons to doubt the figures
};

Summary summarize(const Workload& workload, const Run& run);

std::string as_table(const Target& target, const Workload& workload, const Summary& summary);
std::string as_json(const Target& target, const Workload& workload, const Summary& summary);

}  // namespace cleave::bench
