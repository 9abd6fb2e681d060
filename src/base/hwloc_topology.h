#pragma once

#include <hwloc.h>

#include <memory>

namespace cleave {

// A set of CPUs or of NUMA nodes.
class HwlocSet {
 public:
  HwlocSet() : bits_(hwloc_bitmap_alloc(), hwloc_bitmap_free) {}
  operator hwloc_bitmap_t() const { return bits_.get(); }

 private:
  std::unique_ptr<hwloc_bitmap_s, void (*)(hwloc_bitmap_t)> bits_;
};

// The whole machine, with the parts that this process may not use.
class HwlocTopology {
 public:
  HwlocTopology();
  operator hwloc_topology_t() const { return topology_.get(); }

  // What the process's cpuset and affinity leave it.
  HwlocSet usable_cpus() const;

  int count_cores(hwloc_const_cpuset_t cpus) const;

 private:
  std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)> topology_;
};

}  // namespace cleave
