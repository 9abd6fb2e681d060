#pragma once

#include <functional>
#include <span>

#include "tune/gate.h"
#include "tune/record.h"

// Each of these returns whether it got to its end, which it does unless an outcome is `unfinished`.
namespace cleave::tune {

// One knob's change, and what came of it.
struct Trial {
  const Knob* knob;
  int from;
  int to;
  Outcome outcome;

  Step step() const { return {std::string(knob->name), from, to, outcome.effects}; }
};

using Compare = std::function<Outcome(const Tuning& baseline, const Tuning& candidate)>;
using TrialHandler = std::function<void(const Trial&)>;

// Changes one knob at a time, starting from the record's tuning, until no change passes. The least often
// rejected go first, so that a series of short searches gets as far as one long one; among equals, the
// nearest choices. `record` is up to date whenever `done` is called.
bool search(Record& record, std::span<const Knob> table, const Compare& compare, const TrialHandler& done);

// Compares `tuning` with itself less each optimisation, and less each departure from the defaults. A trial
// goes from without to with, so its gains are what the optimisation is worth.
bool ablate(const Tuning& tuning, std::span<const Knob> table, const Compare& compare,
            const TrialHandler& done);

}  // namespace cleave::tune
