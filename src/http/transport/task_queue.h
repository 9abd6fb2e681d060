#pragma once

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

namespace cleave::http {

// Runs tasks, which must not throw, in order of arrival. Its threads' stacks are deep enough for
// templates and tokenizers whatever the process's own limit.
class TaskQueue {
 public:
  explicit TaskQueue(int threads);
  TaskQueue(const TaskQueue&) = delete;
  TaskQueue& operator=(const TaskQueue&) = delete;

  // Waits for the tasks that have begun, and drops the others.
  ~TaskQueue() { stop(); }

  void post(std::function<void()> task);

 private:
  void work();
  void stop();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  bool stopping_ = false;
  std::vector<pthread_t> threads_;
};

}  // namespace cleave::http
