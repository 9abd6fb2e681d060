#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "tune/gate.h"
#include "tune/rig.h"

// Two builds of Cleave, each in a child process that runs a workload when it is told to and else sleeps.
namespace cleave::tune {

struct Build {
  std::string program;
  std::vector<std::string> arguments;  // that make it call answer_contest()
};

// Throws, when it first runs a side, unless that has the same `workloads`.
std::unique_ptr<Contest> make_build_contest(std::array<Build, 2> builds,
                                            const std::vector<Workload>& workloads, StopRequest stop);

// The child's part. It returns when the parent hangs up.
void answer_contest(const Setup& setup, const Tuning& tuning);

}  // namespace cleave::tune
