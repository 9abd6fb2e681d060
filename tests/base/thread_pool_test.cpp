#include "base/thread_pool.h"

#include <gtest/gtest.h>

#include <chrono>

#include "base/error.h"

namespace cleave {
namespace {

TEST(ThreadPool, RunsEachTaskOnceWhetherThreadsAreAwakeOrAsleep) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    std::vector<int> done_by(threads);
    int total = 0;
    for (int round = 0; round < 1000; ++round) {
      if (round % 200 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
      std::vector<int> runs(round % 9);
      pool.run(round % 9, [&](int index, int thread) {
        ++runs[index];
        ++done_by[thread];
      });
      ASSERT_EQ(runs, std::vector<int>(round % 9, 1));
      total += round % 9;
    }
    for (const int done : done_by) total -= done;
    EXPECT_EQ(total, 0);
  }
}

TEST(ThreadPool, WakesItsThreads) {
  ThreadPool pool(3);
  std::this_thread::sleep_for(std::chrono::milliseconds(10));
  std::atomic<int> arrived = 0;
  std::vector<int> seen(3);
  pool.run(3, [&](int /*index*/, int thread) {
    seen[thread] = 1;
    for (++arrived; arrived < 3;) std::this_thread::yield();
  });
  EXPECT_EQ(seen, std::vector<int>(3, 1));
}

TEST(ThreadPool, PassesOnAFailureAndStaysUsable) {
  ThreadPool pool(3);
  const auto failing = [](int index, int /*thread*/) {
    if (index == 5) fail("task {}", index);
  };
  EXPECT_THROW(pool.run(8, failing), Error);
  EXPECT_NO_THROW(pool.run(4, failing));
}

}  // namespace
}  // namespace cleave
