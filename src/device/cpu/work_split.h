#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/thread_pool.h"

namespace cleave::cpu {

// Units [first, end) of one job.
struct Piece {
  int job;
  int first;
  int end;
};

// Cuts a list of jobs into tasks of equal cost. A task is one stretch of the list, so a thread reads
// long runs of memory, which is what its prefetches count on.
class WorkSplit {
 public:
  void clear();
  void add(int units, int64_t unit_cost);
  int64_t cost() const { return cost_; }

  // `tasks` are followed by up to `small_tasks`, which a thread that finishes early takes instead of waiting.
  void divide(int tasks, int small_tasks = 0);

  // For jobs whose units are a matrix's panels, which lie on the nodes that share_start() gives them. No
  // piece crosses from one node to the next, and a node's pieces make tasks for its own threads.
  void divide_by_node(int tasks, const NodePlacement& placement, int small_tasks = 0);

  std::span<const Piece> pieces() const { return pieces_; }

  template <class Work>
  void run(ThreadPool& pool, const Work& work) const {
    pool.run_by_node(node_ends_, [&](int task, int thread) {
      for (size_t i = task == 0 ? 0 : task_ends_[task - 1]; i < task_ends_[task]; ++i)
        work(pieces_[i], thread);
    });
  }

 private:
  struct Job {
    int units;
    int64_t unit_cost;
  };

  void forget_tasks();
  template <class Share>
  void cut(int tasks, int small_tasks, int64_t cost, const Share& share_of);

  std::vector<Job> jobs_;
  int64_t cost_ = 0;
  std::vector<Piece> pieces_;
  std::vector<size_t> task_ends_;
  std::vector<int> node_ends_{0};  // in the tasks
};

// Costs are in bytes read from memory, or arithmetic that takes as long. A thread gets several tasks only if
// each can cost `comfortable`: then a cold start no longer matters, and they even out threads of unequal
// speed.
int tasks_for(int64_t cost, int threads, int64_t comfortable = 2 << 20);

// Calls work(row) for each row, on several threads if that pays.
template <class Work>
void for_each_row(ThreadPool& pool, int rows, int64_t row_cost, const Work& work) {
  const int64_t tasks = std::min(rows, tasks_for(rows * row_cost, pool.size()));
  pool.run(static_cast<int>(tasks), [&](int task, int /*thread*/) {
    for (auto row = static_cast<int>(int64_t{rows} * task / tasks); row < int64_t{rows} * (task + 1) / tasks;
         ++row) {
      work(row);
    }
  });
}

}  // namespace cleave::cpu
