#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "base/fp8.h"
#include "base/quant_scheme.h"

// A grid is the set of levels that a type's codes stand for. `nearest` rounds to them, and `code` names one.
namespace cleave::quantize {

// The same four lanes on every processor, so that all machines of a split make the same bytes.
inline constexpr int kLanes = 4;
using Lanes = float __attribute__((vector_size(4 * kLanes)));
using LaneBits = int32_t __attribute__((vector_size(4 * kLanes)));

inline Lanes splat(float value) { return Lanes{value, value, value, value}; }
inline Lanes larger(Lanes a, Lanes b) { return a > b ? a : b; }
inline Lanes smaller(Lanes a, Lanes b) { return a < b ? a : b; }
inline Lanes clamped(Lanes x, float low, float high) { return smaller(larger(x, splat(low)), splat(high)); }

// Next to this a float's last place is 1, so adding it rounds to a whole number, ties to even.
inline constexpr float kRounder = 0x1.8p23F;

struct WholeGrid {
  float low;
  float high;
  int zero_code;

  Lanes nearest(Lanes x) const { return (clamped(x, low, high) + kRounder) - kRounder; }
  uint8_t code(float level) const { return static_cast<int>(level) + zero_code; }
};

struct Iq4Grid {
  // Levels are whole, so the nearest one is the same all through each half unit.
  static constexpr auto kCodes = [] {
    std::array<uint8_t, 512> codes{};
    for (int half = 0, code = 0; half < 512; ++half) {
      if (code < 15 && half - 256 >= kIq4Levels[code] + kIq4Levels[code + 1]) ++code;
      codes[half] = code;
    }
    return codes;
  }();

  static Lanes nearest(Lanes x) {
    const LaneBits half = __builtin_convertvector(clamped(x, -127, 127) * 2 + 256, LaneBits);
    const auto level = [&](int lane) { return int32_t{kIq4Levels[kCodes[half[lane]]]}; };
    return __builtin_convertvector((LaneBits{level(0), level(1), level(2), level(3)}), Lanes);
  }
  static uint8_t code(float level) { return kCodes[2 * static_cast<int>(level) + 256]; }
};

inline Lanes nearest_small_float(Lanes x, int mantissa_bits, float least_normal, float largest) {
  x = clamped(x, -largest, largest);
  const Lanes binade = std::bit_cast<Lanes>(std::bit_cast<LaneBits>(x) & 0x7f800000);
  const Lanes rounder =
      larger(binade, splat(least_normal)) * (kRounder / static_cast<float>(1 << mantissa_bits));
  return (x + rounder) - rounder;
}

// Doubled, as in kTwiceE2m1.
struct E2m1Grid {
  static constexpr float kLargest = 12;
  static constexpr auto kCodes = [] {
    std::array<uint8_t, 25> codes{};
    for (int code = 15; code >= 0; --code) codes[kTwiceE2m1[code] + 12] = code;
    return codes;
  }();

  static Lanes nearest(Lanes x) { return nearest_small_float(x, 1, 2, kLargest); }
  static uint8_t code(float level) { return kCodes[static_cast<int>(level) + 12]; }
};

struct E4m3Grid {
  static constexpr float kLargest = 448;

  static Lanes nearest(Lanes x) { return nearest_small_float(x, 3, 0x1p-6F, kLargest); }
  static uint8_t code(float level) { return to_fp8(level); }
};

}  // namespace cleave::quantize
