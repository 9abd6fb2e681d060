#pragma once

#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "device/cpu/kernels.h"

namespace cleave::cpu {

// Inputs for the matrices whose columns are stored in an order of their own.
class ReorderedInputs {
 public:
  // `rows` point to floats, until prepare() points them to those floats in `order` and in `form`.
  void add(std::span<const std::byte*> rows, const std::vector<int32_t>& order, const InputForm& form);

  // What it makes lasts until the next call.
  void prepare(ThreadPool& pool);

  void clear();

 private:
  struct Job {
    const std::byte** row;
    const std::vector<int32_t>* order;
    const InputForm* form;
    size_t offset;
  };

  std::vector<Job> jobs_;
  size_t bytes_ = 0;
  Scratch memory_;
};

}  // namespace cleave::cpu
