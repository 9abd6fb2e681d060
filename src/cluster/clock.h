#pragma once

#include <chrono>

#include "scheduler/sequence.h"

namespace cleave {

inline Seconds steady_seconds() {
  return std::chrono::duration<Seconds>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Time as one loop has lived through it. A long gap between two readings counts for little, since a process
// that was itself frozen must not blame its peers for their silence.
class AwakeClock {
 public:
  Seconds read() {
    constexpr Seconds kLongestGap = 0.5;
    const Seconds now = steady_seconds();
    awake_ += std::min(now - last_, kLongestGap);
    last_ = now;
    return awake_;
  }

 private:
  Seconds last_ = steady_seconds();
  Seconds awake_ = 0;
};

}  // namespace cleave
