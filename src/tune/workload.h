#pragma once

#include <optional>
#include <string>
#include <vector>

namespace cleave::tune {

// A few steps of one kind.
struct Workload {
  std::string name;
  int sequences = 1;
  int depth = 0;   // positions that each sequence has in the cache beforehand
  int tokens = 1;  // of each sequence in each step
  int steps = 1;

  int end() const { return depth + tokens * steps; }
};

// The quickest first.
std::vector<Workload> standard_workloads();

std::vector<std::string> names_of(const std::vector<Workload>& workloads);

// The standard ones that are named, or else all. They shrink to fit the model's context, but a `depth` that
// was asked for and does not fit is an error.
std::vector<Workload> choose_workloads(const std::vector<std::string>& names, std::optional<int> depth,
                                       int max_positions);

// "16 x 1 tokens at depth 128"
std::string describe(const Workload& workload);

}  // namespace cleave::tune
