#pragma once

#include <span>
#include <vector>

#include "blocks/weight_loader.h"
#include "device/device.h"

namespace cleave {

// Runs one layer's experts, wherever they are. They hold no state, so running a call twice is harmless.
class Experts {
 public:
  virtual ~Experts() = default;

  // Fills one row of `out` for each call. All three stay untouched until wait(out) has returned.
  virtual void submit(Rows in, std::span<const ExpertCall> calls, Rows out) = 0;
  virtual void wait(Rows out) = 0;
};

// Experts on the caller's own device, which has nothing else to do while they run.
class LocalExperts final : public Experts {
 public:
  LocalExperts(std::span<const ExpertSpec> specs, WeightLoader& loader, Device& device) : device_(device) {
    for (const ExpertSpec& spec : specs) {
      experts_.push_back({loader.linear(spec.gate), loader.linear(spec.up), loader.linear(spec.down)});
    }
  }

  void submit(Rows in, std::span<const ExpertCall> calls, Rows out) override {
    device_.run_experts(in, experts_, calls, out);
  }

  void wait(Rows /*out*/) override {}

 private:
  Device& device_;
  std::vector<Expert> experts_;
};

}  // namespace cleave
