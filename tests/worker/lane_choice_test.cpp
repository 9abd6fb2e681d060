#include "worker/lane_choice.h"

#include <gtest/gtest.h>

namespace cleave {
namespace {

// The share of 200 steps that ran in two lanes, when those take `ratio` times as long.
double share_in_two_lanes(LaneChoice& choice, int rows, double ratio) {
  int two = 0;
  for (int step = 0; step < 200; ++step) {
    const int lanes = choice.choose(rows);
    choice.observe(rows, lanes, (lanes == 2 ? ratio : 1) * (step == 100 ? 50 : 1));
    two += lanes - 1;
  }
  return two / 200.0;
}

TEST(LaneChoice, LearnsEachSizeAndFollowsAChange) {
  LaneChoice choice(0);
  EXPECT_LT(share_in_two_lanes(choice, 16, 1.4), 0.05);
  EXPECT_GT(share_in_two_lanes(choice, 512, 0.6), 0.95);
  EXPECT_GT(share_in_two_lanes(choice, 16, 0.6), 0.8);
}

TEST(LaneChoice, TriesTheOtherWayOnlyOnceThatCostsLittleInAll) {
  LaneChoice choice(0);
  int steps = 0;
  for (; choice.choose(512) == 2 && steps < 100; ++steps) choice.observe(512, 2, 1.0 + steps);
  EXPECT_EQ(steps, 32);
}

TEST(LaneChoice, ObeysAFixedChoiceButNeverSplitsOneRow) {
  EXPECT_EQ(LaneChoice(1).choose(512), 1);
  EXPECT_EQ(LaneChoice(2).choose(2), 2);
  EXPECT_EQ(LaneChoice(2).choose(1), 1);
  EXPECT_EQ(LaneChoice(0).choose(1), 1);
}

}  // namespace
}  // namespace cleave
