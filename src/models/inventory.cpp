#include "models/inventory.h"

#include "base/error.h"

namespace cleave {

StoredTensor Inventory::claim(const Weight& weight) {
  StoredTensor tensor = checkpoint_.find(weight);
  claimed_.insert(first_place(checkpoint_.tensors(), weight)->tensor);
  return tensor;
}

void Inventory::check_all_claimed() const {
  for (const auto& [name, tensor] : checkpoint_.tensors()) {
    // Older transformers saved these tables, which it recomputes on loading.
    const bool rope_buffer = name.find(".rotary_emb.") != std::string::npos;
    if (!rope_buffer && !claimed_.contains(name)) {
      fail("{}: the configuration does not account for tensor {}", tensor.source->name(), name);
    }
  }
}

}  // namespace cleave
