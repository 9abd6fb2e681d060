#include "worker/decoder.h"

#include <array>
#include <cstring>

#include "blocks/local_experts.h"

namespace cleave {
namespace {

Rows keep_rows(Rows rows, std::span<const int> kept) {
  int count = 0;
  for (const int row : kept) std::memmove(rows[count++], rows[row], rows.width * sizeof(float));
  return rows.slice(0, count);
}

}  // namespace

Decoder::Decoder(const ModelSpec& model, const Checkpoint& checkpoint, Device& device,
                 Experts* remote_experts)
    : device_(device), embedding_scale_(model.embedding_scale) {
  WeightLoader loader(checkpoint, device);
  if (remote_experts == nullptr) local_experts_ = std::make_unique<LocalExperts>(model, loader);
  Experts& experts = remote_experts != nullptr ? *remote_experts : *local_experts_;
  for (const LayerSpec& layer : model.layers) {
    layers_.push_back({loader.norm(layer.mixer_norm), load_mixer(layer.mixer, loader, state_spec_),
                       loader.norm(layer.ffn_norm),
                       Ffn(layer.ffn, static_cast<int>(layers_.size()), loader, experts),
                       layer.residual.branch_scale});
  }
  embedding_ = loader.linear({model.embedding});
  if (model.head) head_ = loader.linear({*model.head});
  final_norm_ = loader.norm(model.final_norm);
  // The head is linear, so scaling its input saves a pass over the logits.
  for (float& weight : final_norm_.weight) weight *= model.logit_scale;
  loader.finish();
}

void Decoder::begin_layer(const Layer& layer, MicroBatch& batch) {
  layer.mixer_norm.apply(device_, batch.residual, batch.branch);
  layer.mixer->forward(device_, batch.pass, batch.branch, batch.branch);
  device_.add(batch.residual, batch.branch, layer.branch_scale);
  // Past the last mixer, a row matters only for its own logits.
  if (&layer == &layers_.back()) {
    batch.residual = keep_rows(batch.residual, batch.wanted);
    batch.branch = batch.branch.slice(0, batch.residual.count);
  }
  layer.ffn_norm.apply(device_, batch.residual, batch.branch);
  layer.ffn.submit(device_, batch.pass, batch.branch);
}

void Decoder::end_layer(const Layer& layer, MicroBatch& batch) {
  device_.add(batch.residual, layer.ffn.wait(device_, batch.pass), layer.branch_scale);
}

Rows Decoder::forward(std::span<MicroBatch> batches) {
  int rows = 0;
  int wanted = 0;
  for (const MicroBatch& batch : batches) {
    rows += static_cast<int>(batch.tokens.size());
    wanted += static_cast<int>(batch.wanted.size());
  }
  const Rows residual = residual_.rows(rows, embedding_.matrix->cols);
  const Rows branch = branch_.rows(rows, residual.width);
  const Rows hidden = hidden_.rows(wanted, residual.width);

  int row = 0;
  for (MicroBatch& batch : batches) {
    batch.residual = residual.slice(row, static_cast<int>(batch.tokens.size()));
    batch.branch = branch.slice(row, batch.residual.count);
    row += batch.residual.count;
    device_.embed(*embedding_.matrix, batch.tokens, embedding_scale_, batch.residual);
    begin_layer(layers_.front(), batch);
  }
  for (size_t layer = 1; layer < layers_.size(); ++layer) {
    for (MicroBatch& batch : batches) {
      end_layer(layers_[layer - 1], batch);
      begin_layer(layers_[layer], batch);
    }
  }
  row = 0;
  for (MicroBatch& batch : batches) {
    end_layer(layers_.back(), batch);
    final_norm_.apply(device_, batch.residual, hidden.slice(row, batch.residual.count));
    row += batch.residual.count;
  }
  return hidden;
}

Rows Decoder::logits(Rows hidden) {
  const Linear& head = head_ ? *head_ : embedding_;
  const Rows logits = logits_.rows(hidden.count, head.matrix->rows);
  device_.linear(hidden, std::array{Projection{&head, logits}});
  return logits;
}

}  // namespace cleave
