#pragma once

#include <cstdint>
#include <optional>
#include <vector>

// Which expert worker holds which experts. It is pure arithmetic: the same input gives the same answer.
namespace cleave {

// A dense FFN counts as a layer's only expert.
struct ExpertDemand {
  int layer = 0;
  uint64_t bytes = 0;
  double load = 0;  // calls lately; all zero before there has been any traffic
};

struct ExpertHost {
  uint64_t capacity_bytes = 0;
  double speed = 1;          // relative to the others
  std::vector<int> experts;  // that it has been given so far: ascending indices of the demands
};

// For each host, the ascending indices of its experts.
using Placement = std::vector<std::vector<int>>;

// Gives every expert a host, and `replicas` of them as far as hosts and memory allow. Hot experts get more.
// Load follows speed, in each layer and in all; a replicated expert's calls go to whichever of its hosts has
// the least to do. It changes as little as it can, and nothing for a small gain, so it settles. Empty if the
// experts do not fit even once.
//
// A call costs in proportion to its expert's bytes. An answer that replaces lost copies moves no others,
// unless only packing afresh makes them fit. Short of that, no hosts wait for each other's room in a circle.
std::optional<Placement> place_experts(const std::vector<ExpertDemand>& experts,
                                       const std::vector<ExpertHost>& hosts, int replicas);

}  // namespace cleave
