#pragma once

#include <optional>

#include "blocks/experts.h"
#include "blocks/pass.h"
#include "blocks/weight_loader.h"

namespace cleave {

// The side of a feed-forward block that stays beside attention: it routes, and hands the rest to the experts.
class Ffn {
 public:
  Ffn(const FfnSpec& spec, int layer, WeightLoader& loader, Experts& experts);

  // `in` stays untouched until wait() has returned.
  void submit(Device& device, Pass& pass, Rows in) const;

  // The result lives in `pass`, until the next submit().
  Rows wait(Device& device, Pass& pass) const;

 private:
  int layer_;
  std::optional<Linear> router_;
  int top_k_ = 1;
  bool renormalize_ = false;
  Experts& experts_;
};

}  // namespace cleave
