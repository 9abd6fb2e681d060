#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace cleave {

// Fork and join for kernels. The calling thread works too; the others spin briefly, then sleep.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return static_cast<int>(helpers_.size()) + 1; }

  // Calls task(index, thread) for each index below `count`, and rethrows the first exception. One
  // caller at a time. It waits for the tasks, not for the threads, so one that is asleep or has lost
  // its core holds up nothing unless it had claimed a task.
  template <class Task>
  void run(int count, const Task& task) {
    run_erased(count, &task, [](const void* erased, int index, int thread) {
      (*static_cast<const Task*>(erased))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void* task, int index, int thread);

  void run_erased(int count, const void* task, Call call);
  void work(int thread);
  void help(int thread);

  const void* task_ = nullptr;
  Call call_ = nullptr;
  int count_ = 0;
  alignas(64) std::atomic<int> unclaimed_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint32_t> round_{0};
  std::atomic<bool> stopping_{false};
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::vector<std::thread> helpers_;
};

}  // namespace cleave
