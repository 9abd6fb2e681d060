#include "base/thread_pool.h"

#include <chrono>
#include <utility>

namespace cleave {
namespace {

// Longer than the gap between two steps of a busy server, and far shorter than anyone can notice.
constexpr std::chrono::microseconds kSpinTime{500};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

template <class Value>
void await_change(const std::atomic<Value>& value, Value old) {
  const auto spin = [&] {
    for (int i = 0; i < 128; ++i) {
      if (value.load(std::memory_order_acquire) != old) return true;
      relax();
    }
    return false;
  };
  if (spin()) return;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (std::chrono::steady_clock::now() < deadline) {
    // On a shared core, the thread that we are waiting for may need this one.
    std::this_thread::yield();
    if (spin()) return;
  }
  value.wait(old);
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back([this, thread] { help(thread); });
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++round_;
  round_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::run_erased(int count, const void* task, Call call) {
  if (count <= 1 || helpers_.empty()) {
    for (int index = 0; index < count; ++index) call(task, index, 0);
    return;
  }
  task_ = task;
  call_ = call;
  count_ = count;
  unfinished_.store(count, std::memory_order_relaxed);
  unclaimed_.store(count, std::memory_order_release);
  ++round_;
  round_.notify_all();
  work(0);
  while (const int left = unfinished_.load(std::memory_order_acquire)) await_change(unfinished_, left);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::work(int thread) {
  int done = 0;
  // A successful claim keeps its round open, so the task's fields may be read only after it.
  for (int left = 0; (left = unclaimed_.fetch_sub(1, std::memory_order_acquire)) > 0; ++done) {
    try {
      call_(task_, count_ - left, thread);
    } catch (...) {
      const std::lock_guard lock(failure_mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
  }
  if (done > 0 && unfinished_.fetch_sub(done) == done) unfinished_.notify_one();
}

void ThreadPool::help(int thread) {
  for (uint32_t seen = 0;;) {
    await_change(round_, seen);
    seen = round_.load();
    if (stopping_) return;
    work(thread);
  }
}

}  // namespace cleave
