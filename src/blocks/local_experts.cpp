#include "blocks/local_experts.h"

namespace cleave {

LocalExperts::LocalExperts(const ModelSpec& model, WeightLoader& loader) {
  for (const LayerSpec& layer : model.layers) {
    layers_.emplace_back();
    for (const ExpertSpec& spec : layer.ffn.experts) layers_.back().push_back(loader.expert(spec));
  }
}

void LocalExperts::submit(Device& device, const ExpertBatch& batch) {
  const Rows outputs = outputs_.rows(static_cast<int>(batch.calls.size()), batch.out.width);
  device.run_experts(batch.in, layers_[batch.layer], batch.calls, outputs);
  terms_.clear();
  ends_.clear();
  for (int call = 0; call < outputs.count; ++call)
    terms_.push_back({outputs[call], batch.weights.data[call]});
  for (int row = 1; row <= batch.out.count; ++row) ends_.push_back(row * batch.weights.width);
  device.combine(terms_, ends_, batch.out);
}

}  // namespace cleave
