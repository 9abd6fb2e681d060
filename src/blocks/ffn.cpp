#include "blocks/ffn.h"

#include <array>
#include <utility>

namespace cleave {

Ffn::Ffn(const FfnSpec& spec, WeightLoader& loader, std::unique_ptr<Experts> experts)
    : experts_(std::move(experts)) {
  if (!spec.router) return;
  router_ = loader.linear({spec.router->weight});
  top_k_ = spec.router->top_k;
  renormalize_ = spec.router->renormalize;
}

void Ffn::submit(Device& device, Pass& pass, Rows in) const {
  pass.expert_calls.resize(static_cast<size_t>(in.count) * top_k_);
  if (router_) {
    const Rows logits = pass.router_scratch.rows(in.count, router_->matrix->rows);
    device.linear(in, std::array{Projection{&*router_, logits}});
    pass.expert_weights = pass.weight_scratch.rows(in.count, top_k_);
    device.route(logits, renormalize_, pass.expert_calls, pass.expert_weights);
  } else {
    for (int row = 0; row < in.count; ++row) pass.expert_calls[row] = {row, 0};
  }
  pass.expert_outputs = pass.output_scratch.rows(in.count * top_k_, in.width);
  experts_->submit(in, pass.expert_calls, pass.expert_outputs);
}

Rows Ffn::wait(Device& device, Pass& pass) const {
  experts_->wait(pass.expert_outputs);
  if (!router_) return pass.expert_outputs;
  const Rows sum = pass.sum_scratch.rows(pass.expert_weights.count, pass.expert_outputs.width);
  device.combine(pass.expert_outputs, pass.expert_weights, sum);
  return sum;
}

}  // namespace cleave
