#pragma once

#include <set>
#include <string>

#include "checkpoint/checkpoint.h"
#include "checkpoint/weight_tensors.h"

namespace cleave {

// Ticks off a checkpoint's tensors as a description calls for them.
class Inventory {
 public:
  explicit Inventory(const Checkpoint& checkpoint) : checkpoint_(checkpoint) {}

  bool has(const Weight& weight) const { return first_place(checkpoint_.tensors(), weight) != nullptr; }

  // Throws if the weight is missing, or has another shape or an unsupported type.
  StoredTensor claim(const Weight& weight);

  // Throws if a tensor is left: it may be a part of the model that the description would leave out.
  void check_all_claimed() const;

 private:
  const Checkpoint& checkpoint_;
  std::set<std::string> claimed_;
};

}  // namespace cleave
