#include "tune/search.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "base/error.h"

namespace cleave::tune {
namespace {

using Speed = std::function<double(const Tuning&)>;

// A gate without noise, whose time runs out after `trials`.
Compare by_speed(Speed speed, int trials = 1 << 20) {
  return [speed = std::move(speed), trials](const Tuning& baseline, const Tuning& candidate) mutable {
    if (trials-- <= 0) return Outcome{};
    const double gain = speed(candidate) / speed(baseline) - 1;
    return Outcome{gain > 0 ? Verdict::accepted : Verdict::no_win, "", {{"a", 6, gain}}};
  };
}

int default_of(const Knob& knob) { return Tuning{}.*knob.value; }

int other_choice(const Knob& knob) {
  return knob.choices.back() == default_of(knob) ? knob.choices.front() : knob.choices.back();
}

size_t candidates() {
  size_t count = 0;
  for (const Knob& knob : knobs()) count += knob.choices.size() - 1;
  return count;
}

void ignore(const Trial& /*trial*/) {}

TEST(Knobs, HaveTheirDefaultAndOffAmongTheirChoices) {
  for (const Knob& knob : knobs()) {
    EXPECT_EQ(std::ranges::count(knob.choices, default_of(knob)), 1) << knob.name;
    EXPECT_EQ(std::ranges::count(knob.choices, knob.off), 1) << knob.name;
    EXPECT_EQ(std::ranges::count(knobs(), knob.value, &Knob::value), 1) << knob.name;
    EXPECT_GE(std::ranges::min(knob.choices), 0) << knob.name;
  }
  EXPECT_EQ(knobs().size() * sizeof(int), sizeof(Tuning));
}

TEST(Search, TriesEveryChoiceOnceIfNothingHelps) {
  Record record;
  EXPECT_TRUE(search(record, knobs(), by_speed([](const Tuning&) { return 1; }), ignore));
  EXPECT_TRUE(record.steps.empty());
  EXPECT_EQ(record.rejections.size(), candidates());
  for (const auto& [name, times] : record.rejections) EXPECT_EQ(times, 1) << name;
}

TEST(Search, ComesBackToAKnobThatHelpsOnlyAfterAnother) {
  const Knob& early = knobs().front();
  const Knob& late = knobs().back();
  const auto speed = [&](const Tuning& tuning) {
    if (tuning.*late.value != other_choice(late)) return 1;
    return tuning.*early.value == other_choice(early) ? 3 : 2;
  };
  Record record{.rejections = {{fmt::format("{}={}", late.name, other_choice(late)), 1}}};
  EXPECT_TRUE(search(record, knobs(), by_speed(speed), ignore));
  ASSERT_EQ(record.steps.size(), 2);
  EXPECT_EQ(record.steps[1].knob, early.name);
  EXPECT_EQ(record.steps[1].from, default_of(early));
  EXPECT_DOUBLE_EQ(record.steps[1].effects.at(0).gain, 0.5);
  EXPECT_EQ(speed(record.tuning()), 3);
}

TEST(Search, KeepsItsStepsWhenStoppedAndShortRunsAddUp) {
  Tuning best;
  for (const Knob& knob : knobs()) best.*knob.value = other_choice(knob);
  const auto speed = [&](const Tuning& tuning) {
    return 1.0 + static_cast<double>(std::ranges::count_if(
                     knobs(), [&](const Knob& knob) { return tuning.*knob.value == best.*knob.value; }));
  };
  Record record;
  Record saved;
  for (size_t run = 0; run < 2 * candidates(); ++run) {
    record = saved;
    EXPECT_FALSE(search(record, knobs(), by_speed(speed, 1), [&](const Trial&) { saved = record; }));
  }
  EXPECT_TRUE(saved.tuning() == best);
  EXPECT_EQ(saved.steps.size(), knobs().size());
}

TEST(Ablation, RemovesEachOptimisationAloneAndCreditsIt) {
  const Knob& tuned = *std::ranges::find_if(
      knobs(), [](const Knob& knob) { return knob.choices.size() > 2 && knob.off != default_of(knob); });
  Tuning tuning;
  tuning.*tuned.value = *std::ranges::find_if(
      tuned.choices, [&](int choice) { return choice != tuned.off && choice != default_of(tuned); });
  const auto speed = [&](const Tuning& tried) {
    if (tried == tuning) return 4;
    return tried.*tuned.value == tuned.off ? 1 : tried.*tuned.value == default_of(tuned) ? 2 : 4;
  };
  std::set<std::string_view> removed;
  std::map<int, double> worth;
  EXPECT_TRUE(ablate(tuning, knobs(), by_speed(speed), [&](const Trial& trial) {
    removed.insert(trial.knob->name);
    if (trial.knob == &tuned) {
      worth[trial.from] = trial.outcome.effects.at(0).gain;
    } else {
      EXPECT_EQ(trial.outcome.effects.at(0).gain, 0);
    }
  }));
  EXPECT_EQ(worth, (std::map<int, double>{{tuned.off, 3}, {default_of(tuned), 1}}));
  for (const Knob& knob : knobs())
    EXPECT_EQ(removed.contains(knob.name), knob.off != tuning.*knob.value) << knob.name;
  EXPECT_FALSE(ablate(tuning, knobs(), by_speed(speed, 2), ignore));
}

}  // namespace
}  // namespace cleave::tune
