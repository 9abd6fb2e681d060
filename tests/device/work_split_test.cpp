#include "device/cpu/work_split.h"

#include <gtest/gtest.h>

#include <random>

namespace cleave::cpu {
namespace {

TEST(WorkSplit, CoversEveryUnitOnceAndInOrder) {
  std::minstd_rand random(1);
  ThreadPool pool(1);
  for (int round = 0; round < 500; ++round) {
    WorkSplit work;
    std::vector<int> units(random() % 6);
    for (int& count : units)
      work.add(count = static_cast<int>(random() % 20), 1 + static_cast<int>(random() % 100000));
    work.divide(1 + static_cast<int>(random() % 40), static_cast<int>(random() % 9));
    std::vector<int> reached(units.size());
    work.run(pool, [&](const Piece& piece, int /*thread*/) {
      EXPECT_EQ(piece.first, reached[piece.job]);
      EXPECT_LT(piece.first, piece.end);
      reached[piece.job] = piece.end;
    });
    ASSERT_EQ(reached, units);
  }
}

TEST(WorkSplit, CutsByCost) {
  WorkSplit work;
  work.add(10, 3);
  work.add(10, 1);
  work.divide(2);
  ASSERT_EQ(work.pieces().size(), 3);
  EXPECT_EQ(work.pieces()[0].end, 7);
}

TEST(WorkSplit, EndsWithSmallTasksWhereEachIsWorthHandingOver) {
  for (const int64_t unit_cost : {1 << 10, 1 << 20}) {
    WorkSplit work;
    work.add(36, unit_cost);
    work.divide(2, 2);
    std::vector<int> ends;
    for (const Piece& piece : work.pieces()) ends.push_back(piece.end);
    EXPECT_EQ(ends, (unit_cost == 1 << 10 ? std::vector{18, 36} : std::vector{16, 32, 34, 36}));
  }
}

}  // namespace
}  // namespace cleave::cpu
