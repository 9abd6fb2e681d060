#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "plan/step.h"

namespace cleave {

// Chooses one sequence's tokens. A choice depends only on the logits, the settings and the history, so a
// new Sampler can take over from the history alone.
class Sampler {
 public:
  explicit Sampler(const SequenceStart& start);

  const Sampling& sampling() const { return sampling_; }
  TokenId token_at(int position) const { return history_[position]; }

  // Chooses the token after the history and appends it. Fills result.token and, if asked for,
  // result.logprobs; or sets result.error if the logits are not finite. May overwrite the logits.
  void sample(std::span<float> logits, ChunkResult& result);

 private:
  bool penalizes() const;
  bool forbids_stopping() const;
  bool adjusts() const;
  void adjust(std::span<float> logits) const;
  void count(int position);

  Sampling sampling_;
  std::vector<TokenId> history_;
  int prompt_tokens_;
  // How often each token of the history occurs in the output. Kept only for the penalties.
  std::unordered_map<TokenId, int> output_counts_;
};

// The chosen token's logprob is NaN if the logits are not finite.
Logprobs score(std::span<const float> logits, TokenId chosen, int alternatives);

}  // namespace cleave
