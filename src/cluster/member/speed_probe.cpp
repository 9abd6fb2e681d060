#include "cluster/member/speed_probe.h"

#include <algorithm>
#include <array>
#include <limits>

#include "cluster/clock.h"

namespace cleave {

double probe_speed(Device& device) {
  // Larger than most caches.
  constexpr int kRows = 16384;
  constexpr int kCols = 4096;
  constexpr int kTokens = 8;
  constexpr Seconds kDuration = 0.1;
  const Linear linear{device.declare({constant_source(std::byte{0}), 0, DType::Q8_0, kRows, kCols}), {}};
  device.load(std::array{linear.matrix.get()});
  std::vector<float> in(size_t{kTokens} * kCols, 1);
  std::vector<float> out(size_t{kTokens} * kRows);
  Seconds best = std::numeric_limits<Seconds>::infinity();
  for (Seconds begin = steady_seconds(), end = begin + kDuration; begin < end; begin = steady_seconds()) {
    device.linear({in.data(), kTokens, kCols}, std::array{Projection{&linear, {out.data(), kTokens, kRows}}});
    best = std::min(best, steady_seconds() - begin);
  }
  return 1 / best;
}

}  // namespace cleave
