#include "tune/gate.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "base/error.h"

namespace cleave::tune {
namespace {

const std::vector<std::string> kWorkloads{"a", "b", "c", "d", "e"};

// Makes up times: the candidate has the given speeds, on a machine with the given faults.
class Script final : public Contest {
 public:
  explicit Script(std::vector<double> speeds, unsigned seed = 0) : speeds(std::move(speeds)), random_(seed) {}

  Sample run(Side side, int workload) override {
    ++runs;
    double seconds =
        std::exp(noise * normal_(random_) + drift * runs) / (side == Side::candidate ? speeds[workload] : 1);
    if (noise > 0 && random_() % 20 == 0) seconds *= 3;  // another program's turn
    if (runs % 2 == 0) seconds *= second_of_pair;
    const bool differs = side == odd_side && workload == odd_workload && runs >= odd_from_run;
    return {seconds, static_cast<uint64_t>(differs ? 99 : workload)};
  }

  void renew() override {
    ++renewals;
    if (!speeds_after_renewal.empty()) speeds = speeds_after_renewal;
  }

  Outcome judged(Purpose purpose = Purpose::decide, int most_runs = 1 << 20) {
    return judge(*this, kWorkloads, purpose, [&] { return runs >= most_runs; });
  }

  std::vector<double> speeds, speeds_after_renewal;
  double noise = 0, drift = 0, second_of_pair = 1;
  Side odd_side = Side::candidate;
  int odd_workload = -1, odd_from_run = 0;
  int runs = 0, renewals = 0;

 private:
  std::mt19937 random_;
  std::normal_distribution<double> normal_;
};

int times_accepted(const std::vector<double>& speeds, double noise, int attempts) {
  int accepted = 0;
  for (int seed = 0; seed < attempts; ++seed) {
    Script script(speeds, seed);
    script.noise = noise;
    accepted += script.judged().verdict == Verdict::accepted ? 1 : 0;
  }
  return accepted;
}

TEST(Effect, HasTheIntervalOfWilcoxonsTables) {
  // With 12 pairs, the 1% critical value is 9, so the bounds are the tenth mean from each end. Of the numbers
  // 1 to 12, the means from the low end are 1, 1.5, 2, 2, 2.5, 2.5, 3, 3, 3, 3.5.
  std::vector<double> ratios;
  for (const int exponent : {7, 1, 12, 3, 9, 5, 2, 11, 4, 10, 6, 8})
    ratios.push_back(std::exp(exponent / 100.0));
  const Effect effect = estimate_effect("a", ratios);
  EXPECT_EQ(effect.pairs, 12);
  EXPECT_NEAR(effect.gain, std::expm1(0.065), 1e-12);
  EXPECT_NEAR(effect.low, std::expm1(0.035), 1e-12);
  EXPECT_NEAR(effect.high, std::expm1(0.095), 1e-12);
}

TEST(Effect, IsNotMovedByOneInterruptedRun) {
  EXPECT_NEAR(estimate_effect("a", std::vector{1.1, 1.1, 50.0, 1.1, 1.1, 1.1}).gain, 0.1, 1e-12);
}

TEST(Gate, AcceptsAWinWithNoLossAndReportsItsSecondMeasurement) {
  Script script({1, 1.2, 1, 0.995, 1});
  script.speeds_after_renewal = {1, 1.1, 1, 0.995, 1};
  const Outcome outcome = script.judged();
  EXPECT_EQ(outcome.verdict, Verdict::accepted);
  ASSERT_EQ(outcome.effects.size(), 5);
  EXPECT_NEAR(outcome.effects[1].gain, 0.1, 1e-9);
  EXPECT_NE(outcome.reason.find("b +10.0%"), std::string::npos) << outcome.reason;
}

TEST(Gate, RejectsOtherBitsOnAnyWorkloadAtAnyTime) {
  for (int workload = 0; workload < 5; ++workload) {
    for (const int from_run : {0, 70}) {
      Script script({2, 2, 2, 2, 2});
      script.odd_workload = workload;
      script.odd_from_run = from_run;
      const Outcome outcome = script.judged();
      EXPECT_EQ(outcome.verdict, Verdict::different_bits);
      EXPECT_TRUE(outcome.reason.ends_with("on " + kWorkloads[workload])) << outcome.reason;
    }
  }
}

TEST(Gate, DoesNotBlameTheCandidateForABaselineThatVaries) {
  Script script({2, 2, 2, 2, 2});
  script.odd_side = Side::baseline;
  script.odd_workload = 2;
  script.odd_from_run = 11;
  EXPECT_THROW(script.judged(), Error);
}

TEST(Gate, RejectsALossOnOneWorkloadWhateverTheOthersWin) {
  for (int loser = 0; loser < 5; ++loser) {
    Script script({2, 2, 2, 2, 2});
    script.speeds[loser] = 0.98;
    const Outcome outcome = script.judged();
    EXPECT_EQ(outcome.verdict, Verdict::loss);
    EXPECT_TRUE(outcome.reason.starts_with("slower on " + kWorkloads[loser])) << outcome.reason;
  }
}

TEST(Gate, RejectsAWinThatIsTooSmallOrDoesNotRepeat) {
  EXPECT_EQ(Script({1.015, 1, 1, 1, 1}).judged().verdict, Verdict::no_win);
  Script lucky({1.3, 1, 1, 1, 1});
  lucky.speeds_after_renewal = {1, 1, 1, 1, 1};
  EXPECT_EQ(lucky.judged().verdict, Verdict::no_win);
  Script mixed({1.3, 1.3, 1, 1, 1});
  mixed.speeds_after_renewal = {1.3, 0.9, 1, 1, 1};
  EXPECT_EQ(mixed.judged().verdict, Verdict::loss);
}

TEST(Gate, IsNotFooledByDriftOrByTheOrderOfRuns) {
  Script warming({1, 1, 1, 1, 1});
  warming.drift = -0.05;
  EXPECT_EQ(warming.judged().verdict, Verdict::no_win);
  Script cached({1, 1, 1, 1, 1});
  cached.second_of_pair = 0.8;
  EXPECT_EQ(cached.judged().verdict, Verdict::no_win);
}

TEST(Gate, RarelyAcceptsPureNoise) {
  for (const double noise : {0.03, 0.15}) EXPECT_LE(times_accepted({1, 1, 1, 1, 1}, noise, 500), 5) << noise;
}

TEST(Gate, SeesWinsAndLossesThroughNoise) {
  EXPECT_GE(times_accepted({1, 1, 1.1, 1, 1}, 0.02, 100), 75);
  EXPECT_LE(times_accepted({1.3, 1.3, 1.3, 0.95, 1.3}, 0.05, 100), 3);
}

TEST(Gate, SpendsLittleOnARoutUnlessAskedToExplain) {
  Script quick({0.5, 1, 1, 1, 1});
  EXPECT_EQ(quick.judged().effects.size(), 1);
  EXPECT_EQ(quick.runs, 2 * (5 + 3));
  const Outcome explained = Script({0.5, 1, 1, 1, 1}).judged(Purpose::explain);
  EXPECT_EQ(explained.verdict, Verdict::loss);
  EXPECT_EQ(explained.effects.size(), 5);
}

TEST(Gate, SurveysWithoutASecondMeasurement) {
  Script script({1.5, 1, 1, 1, 1});
  EXPECT_NEAR(script.judged(Purpose::survey).effects[0].gain, 0.5, 1e-9);
  EXPECT_EQ(script.renewals, 0);
}

TEST(Gate, AcceptsNothingWhenStoppedAtAnyPoint) {
  Script whole({1.5, 1, 1, 1, 1});
  ASSERT_EQ(whole.judged().verdict, Verdict::accepted);
  for (int runs = 0; runs < whole.runs; ++runs) {
    Script cut({1.5, 1, 1, 1, 1});
    EXPECT_EQ(cut.judged(Purpose::decide, runs).verdict, Verdict::unfinished);
    EXPECT_EQ(cut.runs, runs);
  }
}

}  // namespace
}  // namespace cleave::tune
