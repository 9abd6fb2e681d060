#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "blocks/ffn.h"
#include "blocks/mixer.h"
#include "checkpoint/checkpoint.h"
#include "plan/model_spec.h"

namespace cleave {

// The one loop over layers that every family runs.
class Decoder {
 public:
  Decoder(const ModelSpec& model, const Checkpoint& checkpoint, Device& device);

  const StateSpec& state_spec() const { return state_spec_; }

  // Updates the state for all the tokens, and returns the final hidden state of the `wanted` rows, which
  // ascend. The result lasts until the next call.
  Rows forward(Pass& pass, std::span<const TokenId> tokens, std::span<const int> wanted);

  // The result lasts until the next call.
  Rows logits(Rows hidden);

 private:
  struct Layer {
    Norm mixer_norm;
    std::unique_ptr<Mixer> mixer;
    Norm ffn_norm;
    Ffn ffn;
    float branch_scale;
  };

  Device& device_;
  StateSpec state_spec_;
  Linear embedding_;
  float embedding_scale_;
  std::vector<Layer> layers_;
  Norm final_norm_;
  std::optional<Linear> head_;
  Scratch residual_, branch_, logits_;
};

}  // namespace cleave
