#include "models/inventory.h"

#include "base/error.h"

namespace cleave {

StoredTensor Inventory::claim(const Weight& weight) {
  StoredTensor tensor = checkpoint_.find(weight);
  // `find` has refused any of these that is there to no purpose.
  for (const std::string& name : WeightTensors(first_place(checkpoint_.tensors(), weight)->tensor).all()) {
    if (checkpoint_.tensors().contains(name)) claimed_.insert(name);
  }
  return tensor;
}

void Inventory::check_all_claimed() const {
  for (const auto& [name, tensor] : checkpoint_.tensors()) {
    if (!claimed_.contains(name) && !is_unneeded(checkpoint_.tensors(), name)) {
      fail("{}: the configuration does not account for tensor {}", tensor.source->name(), name);
    }
  }
}

}  // namespace cleave
