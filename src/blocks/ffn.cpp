#include "blocks/ffn.h"

#include <array>

namespace cleave {

Ffn::Ffn(const FfnSpec& spec, int layer, WeightLoader& loader, Experts& experts)
    : layer_(layer), experts_(experts) {
  if (!spec.router) return;
  router_ = loader.linear({spec.router->weight});
  top_k_ = spec.router->top_k;
  renormalize_ = spec.router->renormalize;
}

void Ffn::submit(Device& device, Pass& pass, Rows in) const {
  pass.expert_calls.resize(static_cast<size_t>(in.count) * top_k_);
  const Rows weights = pass.weight_scratch.rows(in.count, top_k_);
  if (router_) {
    const Rows logits = pass.router_scratch.rows(in.count, router_->matrix->rows);
    device.linear(in, std::array{Projection{&*router_, logits}});
    device.route(logits, renormalize_, pass.expert_calls, weights);
  } else {
    for (int row = 0; row < in.count; ++row) {
      pass.expert_calls[row] = {row, 0};
      weights[row][0] = 1;
    }
  }
  pass.expert_batch = {pass.lane,         layer_,  in,
                       pass.expert_calls, weights, pass.sum_scratch.rows(in.count, in.width)};
  experts_.submit(device, pass.expert_batch);
}

Rows Ffn::wait(Device& device, Pass& pass) const {
  experts_.wait(device, pass.expert_batch);
  return pass.expert_batch.out;
}

}  // namespace cleave
