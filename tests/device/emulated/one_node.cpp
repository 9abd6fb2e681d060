#include "base/numa_nodes.h"

namespace cleave {

// In place of the one that asks hwloc, which the cross compiler has no copy of.
std::shared_ptr<const NumaNodes> read_numa_nodes() { return nullptr; }

}  // namespace cleave
