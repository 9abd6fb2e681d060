#include "tune/workload.h"

#include <algorithm>

#include "base/error.h"

namespace cleave::tune {
namespace {

constexpr int kStepTokens = 512;  // a server's default step
constexpr int kShallow = 128;
constexpr int kDeep = 4096;

}  // namespace

std::vector<Workload> standard_workloads() {
  return {{"decode", 1, kShallow, 1, 8},
          {"crowd", 16, kShallow, 1, 4},
          {"long-decode", 1, kDeep, 1, 8},
          {"prefill", 1, 0, kStepTokens, 1},
          {"long-prefill", 1, kDeep, kStepTokens, 1}};
}

std::vector<std::string> names_of(const std::vector<Workload>& workloads) {
  std::vector<std::string> names(workloads.size());
  std::ranges::transform(workloads, names.begin(), &Workload::name);
  return names;
}

std::vector<Workload> choose_workloads(const std::vector<std::string>& names, std::optional<int> depth,
                                       int max_positions) {
  std::vector<Workload> chosen;
  const int half = std::max(1, max_positions / 2);
  for (Workload workload : standard_workloads()) {
    if (!names.empty() && std::ranges::find(names, workload.name) == names.end()) continue;
    workload.tokens = std::min(workload.tokens, half);
    workload.steps = std::min(workload.steps, half);
    const int room = max_positions - workload.tokens * workload.steps;
    if (workload.depth == kDeep) {
      if (depth > room) {
        fail("--depth is {}, but in the model's context of {} tokens, {} has room for {}", *depth,
             max_positions, workload.name, room);
      }
      workload.depth = depth.value_or(kDeep);
    }
    workload.depth = std::min(workload.depth, room);
    chosen.push_back(workload);
  }
  return chosen;
}

std::string describe(const Workload& workload) {
  return fmt::format("{} x {} tokens at depth {}", workload.sequences, workload.tokens, workload.depth);
}

}  // namespace cleave::tune
