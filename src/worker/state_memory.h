#pragma once

#include <span>
#include <vector>

#include "base/elastic_memory.h"
#include "plan/step.h"

namespace cleave {

// The pages of every kind of state, in one reserved range. Each kind has addresses for the whole budget,
// so the scheduler can shift memory between kinds without anything moving.
class StateMemory {
 public:
  StateMemory(const StateSpec& spec, uint64_t budget_bytes, PageSize pages);

  std::byte* page(int kind, PageId page) const { return memory_.data() + offset(kind, page); }

  std::span<std::byte> range() const { return {memory_.data(), memory_.size()}; }

  void copy(const PageCopy& copy);
  void release(const PageRelease& release);

 private:
  size_t offset(int kind, PageId page) const { return kind * kind_bytes_ + page * kinds_[kind].page_bytes; }

  std::vector<StateKind> kinds_;
  size_t kind_bytes_;
  ElasticMemory memory_;
};

}  // namespace cleave
