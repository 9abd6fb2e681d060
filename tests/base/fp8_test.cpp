#include "base/fp8.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace cleave {
namespace {

TEST(Fp8, EveryCodeFollowsItsDefinitionAndTiesGoToEven) {
  for (int code = 0; code < 0x7f; ++code) {
    const float value = code < 8 ? std::ldexp(static_cast<float>(code), -9)
                                 : std::ldexp(static_cast<float>(8 + code % 8), code / 8 - 10);
    ASSERT_EQ(from_fp8(code), value);
    ASSERT_EQ(from_fp8(code | 0x80), -value);
    ASSERT_EQ(to_fp8(-value), code | 0x80);
    if (code == 0) continue;
    const float middle = (value + from_fp8(code - 1)) / 2;
    ASSERT_EQ(to_fp8(middle), code / 2 * 2);
    ASSERT_EQ(to_fp8(std::nextafter(middle, 0.0F)), code - 1);
  }
  EXPECT_EQ(from_fp8(to_fp8(1e9F)), 448);
  EXPECT_TRUE(std::isnan(from_fp8(to_fp8(std::nanf("")))));
}

TEST(Fp8, ScaledRowsKeepFourBitsAtAnyMagnitude) {
  std::minstd_rand random(1);
  std::vector<float> values(77);
  for (const float magnitude : {0.0F, 1e-20F, 1.0F, 449.0F, 1e30F}) {
    for (float& value : values) value = magnitude * std::uniform_real_distribution<float>(-1, 1)(random);
    std::vector<std::byte> bytes(mxfp8_bytes(77));
    std::vector<float> back(77);
    encode_mxfp8(values.data(), 77, bytes.data());
    decode_mxfp8(bytes.data(), 77, back.data());
    for (size_t i = 0; i < values.size(); ++i)
      ASSERT_NEAR(back[i], values[i], std::abs(values[i]) / 16 + magnitude * 1e-5);
  }
}

}  // namespace
}  // namespace cleave
