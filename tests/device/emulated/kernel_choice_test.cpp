#include <gtest/gtest.h>

#include <cstdlib>

#include "device/device.h"

namespace cleave {
namespace {

TEST(KernelChoice, FollowsWhatTheCpuHas) {
  std::string names;
  for (const std::string& name : available_kernels()) names += (names.empty() ? "" : ",") + name;
  EXPECT_STREQ(names.c_str(), std::getenv("EXPECTED_KERNELS"));
}

}  // namespace
}  // namespace cleave
