#pragma once

#include <array>
#include <map>
#include <tuple>

#include "plan/state_spec.h"

namespace cleave {

// The work in a step, in the terms that its time is taken to be linear in.
struct StepLoad {
  double chunks = 0;
  double tokens = 0;
  double logit_rows = 0;
  double attended = 0;  // pairs of a token and a position that it reads: arithmetic
  double context = 0;   // positions read by each chunk: memory traffic

  StepLoad operator+(const StepLoad& other) const {
    return {chunks + other.chunks, tokens + other.tokens, logit_rows + other.logit_rows,
            attended + other.attended, context + other.context};
  }
};

// Predicts how long a step takes on this machine and model, from the steps that have run.
class CostModel {
 public:
  explicit CostModel(StateSpec spec) : spec_(std::move(spec)) {}

  StepLoad chunk_load(int position, int tokens, int logit_rows) const;

  // Zero until a step has been observed.
  double seconds(const StepLoad& load) const;

  void observe(const StepLoad& load, double seconds);

 private:
  static constexpr int kTerms = 5;
  using Terms = std::array<double, kTerms>;

  // The running average of the steps of about one size and depth. Each counts once in the fit, so that
  // a million decode steps do not wash out what one deep prefill showed.
  struct Regime {
    Terms terms{};
    double seconds = 0;
  };

  static Terms terms(const StepLoad& load);
  double depth(double position) const;
  double fitted_seconds(const StepLoad& load) const;
  void fit();

  StateSpec spec_;
  std::map<std::tuple<int, int, bool>, Regime> regimes_;
  Terms rates_{};
  // How recent prefill steps compare with the fit, which is neither exact nor aware of a busy machine.
  double prefill_correction_ = 1;
};

}  // namespace cleave
