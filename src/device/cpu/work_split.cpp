#include "device/cpu/work_split.h"

#include <algorithm>
#include <utility>

namespace cleave::cpu {
namespace {

// Below this cost, handing work over takes longer than doing it.
constexpr int64_t kSmallest = 32 << 10;

constexpr int64_t kSmallTasksInOne = 8;

}  // namespace

void WorkSplit::clear() {
  jobs_.clear();
  cost_ = 0;
}

void WorkSplit::add(int units, int64_t unit_cost) {
  jobs_.push_back({units, unit_cost});
  cost_ += units * unit_cost;
}

// Appends tasks, made of the units [first, end) that share_of(units) picks from each job. Those cost `cost`.
template <class Share>
void WorkSplit::cut(int tasks, int small_tasks, int64_t cost, const Share& share_of) {
  const int64_t parts = tasks * kSmallTasksInOne +
                        std::clamp<int64_t>(cost / kSmallest - tasks * kSmallTasksInOne, 0, small_tasks);
  const auto cost_of_first = [&](int count) {
    return cost * (std::min(count, tasks) * kSmallTasksInOne + std::max(0, count - tasks)) / parts;
  };
  const auto end_task = [&] {
    if (pieces_.size() > (task_ends_.empty() ? 0 : task_ends_.back())) task_ends_.push_back(pieces_.size());
  };
  int64_t spent = 0;
  int task = 1;
  for (int job = 0; job < static_cast<int>(jobs_.size()); ++job) {
    const auto [units, unit_cost] = jobs_[job];
    for (auto [first, end] = share_of(units); first < end;) {
      const int64_t fitting = (cost_of_first(task) - spent + unit_cost / 2) / unit_cost;
      const auto taken = static_cast<int>(std::clamp<int64_t>(fitting, 0, end - first));
      if (taken > 0) pieces_.push_back({job, first, first + taken});
      first += taken;
      spent += taken * unit_cost;
      if (first < end) {
        end_task();
        ++task;
      }
    }
  }
  end_task();
  node_ends_.push_back(static_cast<int>(task_ends_.size()));
}

void WorkSplit::forget_tasks() {
  pieces_.clear();
  task_ends_.clear();
  node_ends_.clear();
}

void WorkSplit::divide(int tasks, int small_tasks) {
  forget_tasks();
  cut(tasks, small_tasks, cost_, [](int units) { return std::pair(0, units); });
}

void WorkSplit::divide_by_node(int tasks, const NodePlacement& placement, int small_tasks) {
  if (placement.nodes() == 1) return divide(tasks, small_tasks);
  forget_tasks();
  for (int node = 0; node < placement.nodes(); ++node) {
    const auto share_of = [&](int units) {
      return std::pair(placement.share_start(units, node), placement.share_start(units, node + 1));
    };
    const auto share_size = [&](int units) { return share_of(units).second - share_of(units).first; };
    int64_t cost = 0;
    for (const Job& job : jobs_) cost += share_size(job.units) * job.unit_cost;
    cut(std::max(1, share_size(tasks)), share_size(small_tasks), cost, share_of);
  }
  // Work too small for a second thread is too small for a second node.
  if (tasks == 1) {
    task_ends_ = {pieces_.size()};
    node_ends_ = {1};
  }
}

int tasks_for(int64_t cost, int threads, int64_t comfortable) {
  constexpr int64_t kMostPerThread = 8;
  if (threads == 1 || cost < threads * kSmallest) {
    return static_cast<int>(std::clamp<int64_t>(cost / kSmallest, 1, threads));
  }
  return threads * static_cast<int>(std::clamp<int64_t>(cost / threads / comfortable, 1, kMostPerThread));
}

}  // namespace cleave::cpu
