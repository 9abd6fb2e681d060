#include "base/numbers.h"

#include <gtest/gtest.h>

namespace cleave {
namespace {

TEST(Numbers, EveryHalfFollowsItsDefinition) {
  for (int bits = 0; bits < 0x7c00; ++bits) {
    const int exponent = bits >> 10;
    const int fraction = bits & 1023;
    const double expected =
        exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
    ASSERT_EQ(from_f16(bits), expected);
    ASSERT_EQ(from_f16(bits | 0x8000), -expected);
  }
  EXPECT_TRUE(std::isinf(from_f16(0x7c00)));
  EXPECT_TRUE(std::isnan(from_f16(0x7e00)));
}

TEST(Numbers, Bf16RoundsTiesToEven) {
  EXPECT_EQ(from_bf16(to_bf16(257)), 256);
  EXPECT_EQ(from_bf16(to_bf16(259)), 260);
  EXPECT_EQ(from_bf16(to_bf16(-257.01F)), -258);
  EXPECT_TRUE(std::isnan(from_bf16(to_bf16(std::bit_cast<float>(0x7fffffff)))));
}

}  // namespace
}  // namespace cleave
