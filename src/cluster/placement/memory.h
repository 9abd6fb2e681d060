#pragma once

#include <vector>

#include "cluster/placement/holdings.h"
#include "cluster/placement/transit.h"

// The part of placement that goes by bytes.
namespace cleave::placement {

// Each host's part of the bytes: in proportion to its speed, as far as its capacity allows.
class Quotas {
 public:
  // Of the copies that the floor calls for. Those above it come and go with the load.
  explicit Quotas(const Holdings& holdings);

  double fill(int host, double bytes) const { return bytes / quotas_[host]; }

  // How far the host is from its quota, its spare copies counted or not as suits it. More than 1 is worth
  // correcting.
  double deviation(const Holdings& holdings, int host, double more_bytes = 0) const;

  // Whether a change stays well inside what even_out_bytes would correct, so that it is not undone.
  bool allow(const Holdings& holdings, int host, double more_bytes) const;

 private:
  std::vector<double> quotas_;
  double mean_expert_bytes_ = 0;
};

// Takes off each host what it has no room for.
void shed_excess(Holdings& holdings);

struct Repair {
  bool fits = true;  // every expert has a host
  bool added = false;
};

// Adds the copies that are missing, up to the floor, and drops less needed ones to make room for them.
// `tightly` fills host after host, which wastes the least.
Repair add_missing(Holdings& holdings, bool tightly);

// Moves experts to or from the hosts that are far from their quota.
void even_out_bytes(Holdings& holdings, Transit& transit);

}  // namespace cleave::placement
