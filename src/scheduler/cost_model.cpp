#include "scheduler/cost_model.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>

namespace cleave {
namespace {

constexpr double kNewWeight = 0.25;  // of the latest step in a running average
constexpr double kShortestStep = 1e-6;
constexpr int kFitSweeps = 64;

int magnitude(double value) { return static_cast<int>(std::bit_width(static_cast<uint64_t>(value))); }

bool has_prefill(const StepLoad& load) { return load.tokens > load.chunks; }

void blend(double& average, double value, double weight) { average += weight * (value - average); }

}  // namespace

StepLoad CostModel::chunk_load(int position, int tokens, int logit_rows) const {
  return {.chunks = 1,
          .tokens = static_cast<double>(tokens),
          .logit_rows = static_cast<double>(logit_rows),
          .attended = tokens * depth(position + (tokens + 1) / 2.0),
          .context = depth(position + tokens)};
}

double CostModel::seconds(const StepLoad& load) const {
  return fitted_seconds(load) * (has_prefill(load) ? prefill_correction_ : 1);
}

void CostModel::observe(const StepLoad& load, double seconds) {
  seconds = std::max(seconds, kShortestStep);
  const auto [entry, is_new] =
      regimes_.try_emplace({magnitude(load.tokens), magnitude(load.attended / load.tokens / 128),
                            2 * load.logit_rows > load.tokens});
  Regime& regime = entry->second;
  const double weight = is_new ? 1 : kNewWeight;
  const Terms observed = terms(load);
  for (int i = 0; i < kTerms; ++i) blend(regime.terms[i], observed[i], weight);
  blend(regime.seconds, seconds, weight);
  fit();

  if (has_prefill(load)) {
    // Bounded, so that one step during which the process was stopped does not shrink many chunks.
    const double ratio =
        std::clamp(seconds / fitted_seconds(load), prefill_correction_ / 2, prefill_correction_ * 2);
    blend(prefill_correction_, ratio, 2 * kNewWeight);
  }
}

// While there are too few steps to tell the terms apart, the fit charges the first. That is the safe guess:
// it makes the next chunk smaller, which then shows how much of the time was fixed.
CostModel::Terms CostModel::terms(const StepLoad& load) {
  return {load.tokens, 1, load.attended, load.logit_rows, load.context};
}

// The positions that a token reads, averaged over the kinds of state by their size.
double CostModel::depth(double position) const {
  double read = 0;
  double bytes = 0;
  for (const StateKind& kind : spec_.kinds) {
    if (kind.retention == Retention::slot) continue;
    const auto size = static_cast<double>(kind.page_bytes);
    read +=
        size * (kind.retention == Retention::expiring ? std::min<double>(position, kind.window) : position);
    bytes += size;
  }
  return bytes > 0 ? read / bytes : 0;
}

double CostModel::fitted_seconds(const StepLoad& load) const {
  const Terms values = terms(load);
  return std::inner_product(values.begin(), values.end(), rates_.begin(), 0.0);
}

// Least squares on the relative error, with no rate below zero, by coordinate descent from the last fit.
void CostModel::fit() {
  std::array<Terms, kTerms> products{};
  Terms targets{};
  for (const auto& [key, regime] : regimes_) {
    for (int i = 0; i < kTerms; ++i) {
      const double relative = regime.terms[i] / regime.seconds;
      targets[i] += relative;
      for (int j = 0; j < kTerms; ++j) products[i][j] += relative * regime.terms[j] / regime.seconds;
    }
  }
  for (int sweep = 0; sweep < kFitSweeps; ++sweep) {
    for (int i = 0; i < kTerms; ++i) {
      if (products[i][i] == 0) continue;
      const double explained = std::inner_product(rates_.begin(), rates_.end(), products[i].begin(), 0.0);
      rates_[i] = std::max(0.0, rates_[i] + (targets[i] - explained) / products[i][i]);
    }
  }
}

}  // namespace cleave
