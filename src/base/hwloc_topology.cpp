#include "base/hwloc_topology.h"

#include "base/error.h"

namespace cleave {

HwlocTopology::HwlocTopology() : topology_(nullptr, hwloc_topology_destroy) {
  // Without the second, hwloc would move this thread to every CPU in turn.
  constexpr auto kFlags = HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING;
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) == 0) topology_.reset(topology);
  if (!topology_ || hwloc_topology_set_flags(topology, kFlags) != 0 || hwloc_topology_load(topology) != 0) {
    fail("cannot read the CPU topology");
  }
}

HwlocSet HwlocTopology::usable_cpus() const {
  HwlocSet cpus;
  if (hwloc_get_cpubind(*this, cpus, HWLOC_CPUBIND_PROCESS) != 0) hwloc_bitmap_fill(cpus);
  hwloc_bitmap_and(cpus, cpus, hwloc_topology_get_allowed_cpuset(*this));
  return cpus;
}

int HwlocTopology::count_cores(hwloc_const_cpuset_t cpus) const {
  const HwlocSet one_each;
  hwloc_bitmap_copy(one_each, cpus);
  hwloc_bitmap_singlify_per_core(*this, one_each, 0);
  return hwloc_bitmap_weight(one_each);
}

}  // namespace cleave
