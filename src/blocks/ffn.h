#pragma once

#include <memory>
#include <optional>

#include "blocks/experts.h"
#include "blocks/pass.h"
#include "blocks/weight_loader.h"

namespace cleave {

// The side of a feed-forward block that stays beside attention: routing, and summing the experts' outputs.
class Ffn {
 public:
  Ffn(const FfnSpec& spec, WeightLoader& loader, std::unique_ptr<Experts> experts);

  // `in` stays untouched until wait() has returned.
  void submit(Device& device, Pass& pass, Rows in) const;

  // The result lives in `pass`, until the next submit().
  Rows wait(Device& device, Pass& pass) const;

 private:
  std::optional<Linear> router_;
  int top_k_ = 1;
  bool renormalize_ = false;
  std::unique_ptr<Experts> experts_;
};

}  // namespace cleave
