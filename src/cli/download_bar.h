#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "checkpoint/hub.h"

namespace cleave {

// Shows downloads on standard error: a bar on a terminal, otherwise a line every few seconds.
class DownloadBar {
 public:
  void operator()(const DownloadProgress& progress);

 private:
  using Clock = std::chrono::steady_clock;

  std::string file_;
  uint64_t resumed_bytes_ = 0;
  bool complete_ = false;
  Clock::time_point started_;
  Clock::time_point next_report_;
};

}  // namespace cleave
