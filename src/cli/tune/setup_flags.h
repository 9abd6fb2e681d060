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

  // Finds the model, downloading it if need be. Throws unless it fits in memory.
  Setup open() const;

  std::string tuning() const { return engine_flags_.options().tuning; }

  // Those that give another process the same setup, but for --tuning.
  std::vector<std::string> arguments_for(const Setup& setup) const;

 private:
  EngineFlags engine_flags_;
  std::vector<std::string> workloads_;
  std::optional<int> depth_;
  std::vector<std::string> given_;  // as "--flag=value"
};

// Throws unless one or two copies of the model fit in memory.
void check_room(const Setup& setup, int copies);

Conditions conditions_of(const Setup& setup);

}  // namespace cleave::tune
