#include "cluster/member/speed_probe.h"

#include <algorithm>
#include <array>
#include <limits>

#include "cluster/clock.h"

namespace cleave {
namespace {

class Zeros final : public ByteSource {
 public:
  const std::string& name() const override { return name_; }
  uint64_t size() const override { return std::numeric_limits<uint64_t>::max(); }
  void read(uint64_t /*offset*/, std::span<std::byte> out) const override {
    std::ranges::fill(out, std::byte{0});
  }

 private:
  std::string name_ = "zeros";
};

}  // namespace

double probe_speed(Device& device) {
  // Larger than most caches.
  constexpr int kRows = 16384;
  constexpr int kCols = 4096;
  constexpr int kTokens = 8;
  constexpr Seconds kDuration = 0.1;
  const Linear linear{device.declare({std::make_shared<Zeros>(), 0, DType::Q8_0, kRows, kCols}), {}};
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
