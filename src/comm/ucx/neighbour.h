#pragma once

#include <string>

#include "comm/descriptor.h"

// What two processes on one machine need in order to share memory.
namespace cleave::comm {

// Equal for two processes if each may open the other's descriptors and reach its wake-up socket. UCX itself
// compares neither users nor network namespaces.
std::string neighbourhood();

// A pipe that hangs up the moment its maker drops it or dies. Over shared memory UCX would miss the first,
// and find the second only by polling.
class Lifeline {
 public:
  Lifeline();

  const std::string& name() const { return name_; }

  // Another process's lifeline, to poll; empty if it is gone.
  static Descriptor follow(const std::string& name);

 private:
  Descriptor write_end_;
  std::string name_;
};

}  // namespace cleave::comm
