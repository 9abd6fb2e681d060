#include "engine/capacity.h"

#include <gtest/gtest.h>

#include "base/error.h"

namespace cleave {
namespace {

constexpr uint64_t kMiB = 1 << 20;
constexpr uint64_t kGiB = 1 << 30;

TEST(Capacity, RefusesWeightsThatDoNotFitWithTheFigures) {
  EXPECT_NO_THROW(check_weights_fit(7 * kGiB, 8 * kGiB));
  EXPECT_THROW(check_weights_fit(8 * kGiB - kMiB, 8 * kGiB), Error);
  EXPECT_THROW(check_weights_fit(UINT64_MAX, 8 * kGiB), Error);
  try {
    check_weights_fit(15 * kGiB, 8 * kGiB);
    FAIL();
  } catch (const Error& error) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "15.00 GiB", error.what());
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "8.00 GiB", error.what());
  }
}

TEST(Capacity, TheCacheGetsHalfOfWhatIsLeft) {
  EXPECT_EQ(cache_budget({}, 6 * kGiB), 3 * kGiB);
  EXPECT_EQ(cache_budget({.kv_cache_memory = kMiB}, 6 * kGiB), kMiB);
}

TEST(Capacity, LowersOnlyAContextThatWasNotAskedFor) {
  const StateSpec state{{{Retention::growing, 0, kMiB}}};
  const EngineOptions explicit_length{.max_model_len = 1000};
  EXPECT_EQ(fitting_context({}, 1000, state, 16 * kMiB), 1000);
  EXPECT_EQ(fitting_context({}, 1000, state, 10 * kMiB + 5), 640);
  EXPECT_THROW(fitting_context(explicit_length, 1000, state, 10 * kMiB), Error);
  EXPECT_THROW(fitting_context({}, 1000, state, kMiB - 1), Error);

  EXPECT_EQ(wanted_context({}, 999), 999);
  EXPECT_EQ(wanted_context(explicit_length, 2000), 1000);
  EXPECT_THROW(wanted_context(explicit_length, 999), Error);
}

}  // namespace
}  // namespace cleave
