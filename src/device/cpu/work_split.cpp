#include "device/cpu/work_split.h"

#include <algorithm>

namespace cleave::cpu {

void WorkSplit::clear() {
  jobs_.clear();
  cost_ = 0;
}

void WorkSplit::add(int units, int64_t unit_cost) {
  jobs_.push_back({units, unit_cost});
  cost_ += units * unit_cost;
}

void WorkSplit::divide(int tasks) {
  pieces_.clear();
  task_ends_.clear();
  const auto end_task = [&] {
    if (pieces_.size() > (task_ends_.empty() ? 0 : task_ends_.back())) task_ends_.push_back(pieces_.size());
  };
  int64_t spent = 0;
  int task = 1;
  for (int job = 0; job < static_cast<int>(jobs_.size()); ++job) {
    const auto [units, unit_cost] = jobs_[job];
    for (int first = 0; first < units;) {
      const int64_t fitting = (cost_ * task / tasks - spent + unit_cost / 2) / unit_cost;
      const auto taken = static_cast<int>(std::clamp<int64_t>(fitting, 0, units - first));
      if (taken > 0) pieces_.push_back({job, first, first + taken});
      first += taken;
      spent += taken * unit_cost;
      if (first < units) {
        end_task();
        ++task;
      }
    }
  }
  end_task();
}

int tasks_for(int64_t cost, int threads, int64_t comfortable) {
  // Below this, handing work over takes longer than doing it.
  constexpr int64_t kSmallest = 32 << 10;
  constexpr int64_t kMostPerThread = 8;
  if (threads == 1 || cost < threads * kSmallest) {
    return static_cast<int>(std::clamp<int64_t>(cost / kSmallest, 1, threads));
  }
  return threads * static_cast<int>(std::clamp<int64_t>(cost / threads / comfortable, 1, kMostPerThread));
}

}  // namespace cleave::cpu
