#include "tune/search.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <set>
#include <utility>

namespace cleave::tune {
namespace {

std::string candidate_name(const Knob& knob, int value) { return fmt::format("{}={}", knob.name, value); }

Tuning with(Tuning tuning, const Knob& knob, int value) {
  tuning.*knob.value = value;
  return tuning;
}

std::optional<Trial> next_trial(const Record& record, std::span<const Knob> table,
                                const std::set<std::string>& tried) {
  const Tuning tuning = record.tuning();
  std::optional<Trial> best;
  std::pair<int, ptrdiff_t> best_rank;
  for (const Knob& knob : table) {
    const auto current = std::ranges::find(knob.choices, tuning.*knob.value);
    for (auto choice = knob.choices.begin(); choice != knob.choices.end(); ++choice) {
      const std::string name = candidate_name(knob, *choice);
      if (choice == current || tried.contains(name)) continue;
      const auto rejected = record.rejections.find(name);
      const std::pair rank(rejected == record.rejections.end() ? 0 : rejected->second,
                           std::abs(choice - current));
      if (best && rank >= best_rank) continue;
      best = Trial{&knob, tuning.*knob.value, *choice};
      best_rank = rank;
    }
  }
  return best;
}

}  // namespace

bool search(Record& record, std::span<const Knob> table, const Compare& compare, const TrialHandler& done) {
  std::set<std::string> tried;  // against the current tuning
  while (std::optional<Trial> trial = next_trial(record, table, tried)) {
    const Knob& knob = *trial->knob;
    trial->outcome = compare(record.tuning(), with(record.tuning(), knob, trial->to));
    if (trial->outcome.verdict == Verdict::unfinished) return false;
    if (trial->outcome.verdict == Verdict::accepted) {
      record.steps.push_back(trial->step());
      // Knobs interact, so all the others get another turn.
      tried = {candidate_name(knob, trial->from)};
    } else {
      tried.insert(candidate_name(knob, trial->to));
      ++record.rejections[candidate_name(knob, trial->to)];
    }
    done(*trial);
  }
  return true;
}

bool ablate(const Tuning& tuning, std::span<const Knob> table, const Compare& compare,
            const TrialHandler& done) {
  for (const Knob& knob : table) {
    for (const int without : std::set{knob.off, Tuning{}.*knob.value}) {
      if (without == tuning.*knob.value) continue;
      const Trial trial{&knob, without, tuning.*knob.value, compare(with(tuning, knob, without), tuning)};
      if (trial.outcome.verdict == Verdict::unfinished) return false;
      done(trial);
    }
  }
  return true;
}

}  // namespace cleave::tune
