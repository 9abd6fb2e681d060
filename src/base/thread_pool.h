#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "base/node_placement.h"

namespace cleave {

// Fork and join for kernels. The calling thread works too; the others spin briefly, then sleep. On
// several NUMA nodes, each thread keeps to one of them.
class ThreadPool {
 public:
  explicit ThreadPool(int threads) : ThreadPool(NodePlacement(threads)) {}
  explicit ThreadPool(NodePlacement placement);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return static_cast<int>(helpers_.size()) + 1; }
  const NodePlacement& placement() const { return placement_; }

  // Calls task(index, thread) for each index below `count`, and rethrows the first exception. One
  // caller at a time. It waits for the tasks, not for the threads, so one that is asleep or has lost
  // its core holds up nothing unless it had claimed a task.
  template <class Task>
  void run(int count, const Task& task) {
    run_erased({&count, 1}, &task, call<Task>);
  }

  // The same, for tasks that belong to nodes: node n's end at ends[n]. A thread takes its own node's first,
  // then helps the others. The caller is bound to its node from then on, until it destroys the pool or calls
  // placement().unbind_thread().
  template <class Task>
  void run_by_node(std::span<const int> ends, const Task& task) {
    run_erased(ends, &task, call<Task>);
  }

 private:
  using Call = void (*)(const void* task, int index, int thread);

  // One node's tasks.
  struct alignas(64) Queue {
    std::atomic<int> unclaimed{0};
    int end = 0;
  };

  template <class Task>
  static void call(const void* task, int index, int thread) {
    (*static_cast<const Task*>(task))(index, thread);
  }

  void run_erased(std::span<const int> ends, const void* task, Call call);
  int drain(Queue& queue, int thread);
  void work(int thread);
  void help(int thread);

  const NodePlacement placement_;
  std::vector<Queue> queues_;
  alignas(64) const void* task_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint32_t> round_{0};
  std::atomic<bool> stopping_{false};
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::vector<std::thread> helpers_;
};

}  // namespace cleave
