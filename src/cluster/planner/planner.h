#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cluster/planner/simulate.h"

// Whether and how to split a model on some hardware.
namespace cleave::planner {

struct Question {
  Workload workload;
  std::optional<int> concurrency;       // by default the most that memory and the goal allow
  std::optional<double> token_seconds;  // the goal
  // Whichever of these are absent are chosen.
  std::optional<int> attention_workers;
  std::optional<int> expert_workers;
  std::optional<int> micro_batches;
  bool lockstep = false;
  bool fp8_wire = false;
};

struct Candidate {
  int attention_workers = 0;  // 0 if it is not split
  int expert_workers = 0;
  int micro_batches = 1;
  int servers = 1;     // unsplit, there is one on each machine that can hold it
  int processors = 1;  // machines, or accelerators if they have them
  std::string misfit;  // why it does not fit in memory; if so, nothing below is set

  int concurrency = 0;
  int streams = 0;           // of the busiest attention worker
  uint64_t cache_bytes = 0;  // that it needs for them, as far as there is room
  uint64_t free_bytes = 0;   // that the weights leave it
  Outcome outcome;
  bool meets_goal = false;

  bool fits() const { return misfit.empty(); }
};

enum class Verdict : uint8_t { split_pays, split_to_fit, split_for_goal, do_not_split, nothing_fits };

struct Plan {
  Candidate unsplit;              // on the same machines as the best split
  std::vector<Candidate> splits;  // best first
  Verdict verdict = Verdict::nothing_fits;

  const Candidate& recommended() const { return verdict == Verdict::do_not_split ? unsplit : splits.front(); }
};

// Throws if the question cannot be asked of this model or hardware.
void check_question(const ModelShape& model, const Question& question);
Plan make_plan(const ModelShape& model, const Hardware& hardware, const Question& question);

}  // namespace cleave::planner
