#include "blocks/rotary_angles.h"

#include <cmath>

namespace cleave {

Rows RotaryAngles::get(const RopeSpec& spec, std::span<const int> positions) {
  const auto pairs = static_cast<int>(spec.frequencies.size());
  const Rows angles = memory_.rows(static_cast<int>(positions.size()), 2 * pairs);
  if (spec_ != nullptr && *spec_ == spec) return angles;
  spec_ = &spec;
  for (int row = 0; row < angles.count; ++row) {
    for (int i = 0; i < pairs; ++i) {
      // Rounded to float32 as in training; an exact angle would differ at long range.
      const float angle = static_cast<float>(positions[row]) * spec.frequencies[i];
      angles[row][i] = std::cos(angle) * spec.magnitude;
      angles[row][pairs + i] = std::sin(angle) * spec.magnitude;
    }
  }
  return angles;
}

}  // namespace cleave
