#pragma once

#include <array>
#include <string>
#include <string_view>

#include "base/elastic_memory.h"
#include "base/thread_pool.h"
#include "device/ceiling_loops.h"

namespace cleave::tune {

inline constexpr std::array<std::string_view, kArithmetics> kArithmeticNames{"int8", "bf16", "float32"};

// The most that some threads can do in a second.
struct Ceilings {
  double read_bytes = 0;
  std::array<double, kArithmetics> multiply_adds{};
};

class CeilingGauge {
 public:
  // Takes memory that no processor's cache holds: 1 GiB, or more for many threads, if there is room.
  CeilingGauge(const std::string& kernels, ThreadPool& pool);

  // Raises the ceilings to what a few more short runs reach. Spread over time, they find a quiet moment.
  void measure();

  const Ceilings& ceilings() const { return best_; }

 private:
  CeilingLoops loops_;
  ThreadPool& pool_;
  size_t thread_bytes_;
  ElasticMemory memory_;
  size_t next_slice_ = 0;
  Ceilings best_;
};

}  // namespace cleave::tune
