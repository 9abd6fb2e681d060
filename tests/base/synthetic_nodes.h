#pragma once

#include <cstdlib>
#include <string>

#include "base/node_placement.h"

namespace cleave {

// The nodes that hwloc finds while one of its variables is set.
inline std::shared_ptr<const NumaNodes> nodes_with(const char* variable, const std::string& value) {
  setenv(variable, value.c_str(), 1);
  auto nodes = read_numa_nodes();
  unsetenv(variable);
  return nodes;
}

// Binding to these does nothing.
inline std::shared_ptr<const NumaNodes> synthetic_nodes(const std::string& description) {
  return nodes_with("HWLOC_SYNTHETIC", description);
}

}  // namespace cleave
