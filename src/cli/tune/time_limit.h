#pragma once

#include <optional>

#include "cli/flag.h"
#include "tune/gate.h"

namespace cleave::tune {

// Ends a measurement at --minutes, or at SIGINT or SIGTERM. A second signal ends the program at once.
class TimeLimit {
 public:
  Flag flag();

  // Starts the clock, and takes over the signals.
  StopRequest start() const;

  // As a shell reports the signal; nothing if none came.
  static std::optional<int> signal_status();

 private:
  std::optional<double> minutes_;
};

}  // namespace cleave::tune
