#include "worker/sampler.h"

#include <algorithm>
#include <cmath>

#include "worker/draw.h"
#include "worker/logit_row.h"

namespace cleave {
namespace {

// An extreme repetition penalty must neither overflow a logit nor mask it.
constexpr float kLargestLogit = 1e30F;

Logprobs score_row(const LogitRow& row, TokenId chosen, int alternatives) {
  if (!row.finite()) return {.chosen = {chosen, std::numeric_limits<float>::quiet_NaN(), 0}};
  const double log_mass = std::log(row.mass(LogitRow::kMasked, 1));
  const auto entry = [&](TokenId token, int rank) {
    return TokenLogprob{token, static_cast<float>(static_cast<double>(row[token]) - row.max() - log_mass),
                        rank};
  };
  Logprobs logprobs{.chosen = entry(chosen, row.rank(chosen))};
  for (const TokenId token : row.likeliest(alternatives)) {
    logprobs.top.push_back(entry(token, static_cast<int>(logprobs.top.size()) + 1));
  }
  return logprobs;
}

void mask_all_but(std::span<float> logits, const std::vector<TokenId>& allowed) {
  std::vector<float> kept(allowed.size());
  std::ranges::transform(allowed, kept.begin(), [&](TokenId token) { return logits[token]; });
  std::ranges::fill(logits, LogitRow::kMasked);
  for (size_t i = 0; i < allowed.size(); ++i) logits[allowed[i]] = kept[i];
}

}  // namespace

Sampler::Sampler(const SequenceStart& start)
    : sampling_(start.sampling), history_(start.history), prompt_tokens_(start.prompt_tokens) {
  for (int position = 0; position < std::ssize(history_); ++position) count(position);
}

void Sampler::sample(std::span<float> logits, ChunkResult& result) {
  const LogitRow raw(logits);
  if (!raw.finite()) {
    result.error = "the model produced logits that are not finite";
    return;
  }
  const auto position = static_cast<int>(history_.size());
  if (adjusts()) {
    // Logprobs are those of the raw logits, which must then survive.
    std::vector<float> copy;
    if (sampling_.logprobs) {
      copy.assign(logits.begin(), logits.end());
      logits = copy;
    }
    adjust(logits);
    const LogitRow adjusted(logits);
    if (adjusted.max() == LogitRow::kMasked) {
      result.error = "the sampling settings allow no token";
      return;
    }
    result.token = draw(adjusted, sampling_, position);
  } else {
    result.token = draw(raw, sampling_, position);
  }
  if (sampling_.logprobs) result.logprobs = score_row(raw, *result.token, *sampling_.logprobs);
  history_.push_back(*result.token);
  count(position);
}

bool Sampler::penalizes() const {
  return sampling_.repetition_penalty != 1 || sampling_.frequency_penalty != 0 ||
         sampling_.presence_penalty != 0;
}

bool Sampler::forbids_stopping() const {
  return std::ssize(history_) - prompt_tokens_ < sampling_.min_tokens;
}

bool Sampler::adjusts() const {
  return penalizes() || forbids_stopping() || !sampling_.logit_bias.empty() ||
         !sampling_.allowed_tokens.empty();
}

// Bias, then penalties, as in vLLM. The masks come last so that nothing can lift them.
void Sampler::adjust(std::span<float> logits) const {
  for (const auto& [token, bias] : sampling_.logit_bias) logits[token] += bias;
  for (const auto& [token, occurrences] : output_counts_) {
    float logit = logits[token];
    logit = logit > 0 ? logit / sampling_.repetition_penalty : logit * sampling_.repetition_penalty;
    logit -= sampling_.frequency_penalty * static_cast<float>(occurrences);
    if (occurrences > 0) logit -= sampling_.presence_penalty;
    logits[token] = std::clamp(logit, -kLargestLogit, kLargestLogit);
  }
  if (!sampling_.allowed_tokens.empty()) mask_all_but(logits, sampling_.allowed_tokens);
  if (forbids_stopping()) {
    for (const TokenId token : sampling_.stop_tokens) logits[token] = LogitRow::kMasked;
  }
}

void Sampler::count(int position) {
  if (penalizes()) output_counts_[history_[position]] += position >= prompt_tokens_ ? 1 : 0;
}

Logprobs score(std::span<const float> logits, TokenId chosen, int alternatives) {
  return score_row(LogitRow(logits), chosen, alternatives);
}

}  // namespace cleave
