#pragma once

#include <array>
#include <memory>

#include "tune/gate.h"
#include "tune/rig.h"

namespace cleave::tune {

// Two tunings in this process. They share one copy of the weights, unless they differ in a knob that acts at
// load, and that copy stays for the next pair.
class TuningContest final : public Contest {
 public:
  explicit TuningContest(Setup setup) : setup_(std::move(setup)) {}

  void enter(const Tuning& baseline, const Tuning& candidate);

  Sample run(Side side, int workload) override;
  void renew() override;

 private:
  Setup setup_;
  std::array<Tuning, 2> tunings_;
  std::vector<std::unique_ptr<Rig>> rigs_;  // each runs one of them, or both
};

}  // namespace cleave::tune
