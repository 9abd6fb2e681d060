#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/engine_flags.h"
#include "tune/conditions.h"
#include "tune/rig.h"

namespace cleave::tune {

// MODEL and the flags of every command that runs workloads on a worker of its own.
class SetupFlags {
 public:
  std::vector<Flag> flags();

  // Finds the model, downloading it if need be. Throws unless `copies` of it fit in memory.
  Setup open(int copies) const;

 private:
  EngineFlags engine_flags_;
  std::vector<std::string> workloads_;
  std::optional<int> depth_;
};

Conditions conditions_of(const Setup& setup);

}  // namespace cleave::tune
