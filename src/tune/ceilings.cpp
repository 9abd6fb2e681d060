#include "tune/ceilings.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "base/host.h"
#include "cluster/clock.h"
#include "device/device.h"

namespace cleave::tune {
namespace {

constexpr size_t kMiB = 1 << 20;
constexpr int kRounds = 4;
constexpr int kSlices =
    4;  // short reads more often fall in a quiet moment, and are still cold when their turn comes
constexpr int kPasses = 25'000;         // some milliseconds, against which waking the threads is nothing
constexpr int kOrdinaryNumbers = 0x3c;  // as bytes of every operand type

size_t bytes_per_thread(size_t threads) {
  const size_t total = std::min<size_t>(std::max(1024 * kMiB, 32 * kMiB * threads), available_memory() / 4);
  return std::max(kMiB, total / threads / kMiB * kMiB);
}

// Raises `best` to the rate of `work`, which returns how much one thread did.
template <class Work>
void raise(double& best, ThreadPool& pool, const Work& work) {
  std::vector<double> done(pool.size());
  const Seconds begin = steady_seconds();
  pool.run(pool.size(), [&](int task, int thread) { done[task] = work(thread); });
  best = std::max(best, std::accumulate(done.begin(), done.end(), 0.0) / (steady_seconds() - begin));
}

}  // namespace

CeilingGauge::CeilingGauge(const std::string& kernels, ThreadPool& pool)
    : loops_(ceiling_loops(kernels)),
      pool_(pool),
      thread_bytes_(bytes_per_thread(pool.size())),
      memory_(thread_bytes_ * pool.size()) {
  // Each thread writes its own part first, which puts that on its NUMA node. One may get no task, though.
  const auto fill = [&](int thread) {
    std::byte* part = memory_.data() + thread * thread_bytes_;
    if (*part == std::byte{0}) std::memset(part, kOrdinaryNumbers, thread_bytes_);
  };
  pool.run(pool.size(), [&](int /*task*/, int thread) { fill(thread); });
  for (int thread = 0; thread < pool.size(); ++thread) fill(thread);
}

void CeilingGauge::measure() {
  for (int round = 0; round < kRounds; ++round) {
    for (const int streams : {1, 4, 8}) {
      const size_t bytes = thread_bytes_ / kSlices;
      const size_t offset = next_slice_++ % kSlices * bytes;
      raise(best_.read_bytes, pool_, [&](int thread) {
        loops_.read(memory_.data() + thread * thread_bytes_ + offset, bytes / streams, streams);
        return static_cast<double>(bytes);
      });
    }
    for (int kind = 0; kind < kArithmetics; ++kind) {
      raise(best_.multiply_adds[kind], pool_, [&](int thread) {
        float sum = 0;
        return loops_.multiply_add[kind](memory_.data() + thread * thread_bytes_, kPasses, &sum);
      });
    }
  }
}

}  // namespace cleave::tune
