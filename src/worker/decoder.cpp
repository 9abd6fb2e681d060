#include "worker/decoder.h"

#include <array>
#include <cstring>

namespace cleave {
namespace {

Rows keep_rows(Rows rows, std::span<const int> kept) {
  int count = 0;
  for (const int row : kept) std::memmove(rows[count++], rows[row], rows.width * sizeof(float));
  return rows.slice(0, count);
}

}  // namespace

Decoder::Decoder(const ModelSpec& model, const Checkpoint& checkpoint, Device& device)
    : device_(device), embedding_scale_(model.embedding_scale) {
  WeightLoader loader(checkpoint, device);
  for (const LayerSpec& layer : model.layers) {
    layers_.push_back(
        {loader.norm(layer.mixer_norm), load_mixer(layer.mixer, loader, state_spec_),
         loader.norm(layer.ffn_norm),
         Ffn(layer.ffn, loader, std::make_unique<LocalExperts>(layer.ffn.experts, loader, device)),
         layer.residual.branch_scale});
  }
  embedding_ = loader.linear({model.embedding});
  if (model.head) head_ = loader.linear({*model.head});
  final_norm_ = loader.norm(model.final_norm);
  // The head is linear, so scaling its input saves a pass over the logits.
  for (float& weight : final_norm_.weight) weight *= model.logit_scale;
  loader.finish();
}

Rows Decoder::forward(Pass& pass, std::span<const TokenId> tokens, std::span<const int> wanted) {
  Rows x = residual_.rows(static_cast<int>(tokens.size()), embedding_.matrix->cols);
  Rows branch = branch_.rows(x.count, x.width);
  device_.embed(*embedding_.matrix, tokens, embedding_scale_, x);
  for (const Layer& layer : layers_) {
    layer.mixer_norm.apply(device_, x, branch);
    layer.mixer->forward(device_, pass, branch, branch);
    device_.add(x, branch, layer.branch_scale);
    // Past the last mixer, a row matters only for its own logits.
    if (&layer == &layers_.back()) {
      x = keep_rows(x, wanted);
      branch = branch.slice(0, x.count);
    }
    layer.ffn_norm.apply(device_, x, branch);
    layer.ffn.submit(device_, pass, branch);
    device_.add(x, layer.ffn.wait(device_, pass), layer.branch_scale);
  }
  final_norm_.apply(device_, x, x);
  return x;
}

Rows Decoder::logits(Rows hidden) {
  const Linear& head = head_ ? *head_ : embedding_;
  const Rows logits = logits_.rows(hidden.count, head.matrix->rows);
  device_.linear(hidden, std::array{Projection{&head, logits}});
  return logits;
}

}  // namespace cleave
