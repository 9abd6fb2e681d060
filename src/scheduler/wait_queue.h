#pragma once

#include <map>
#include <optional>

#include "scheduler/sequence.h"

namespace cleave {

// The sequences that wait for a seat or for memory, best rank first. So that a stream of urgent requests
// cannot starve the others, the oldest is now and then promoted above every priority until it ends.
class WaitQueue {
 public:
  // How long a sequence waits before it may be promoted, and the pause from one's end to the next promotion.
  static constexpr Seconds kPatience = 30;

  size_t size() const { return by_rank_.size(); }
  Sequence* front() const { return by_rank_.empty() ? nullptr : by_rank_.begin()->second; }

  void push(Sequence& sequence);
  void erase(const Sequence& sequence);

  void promote_overdue(Seconds now);

  // For every sequence that ends, waiting or not.
  void forget(const Sequence& sequence, Seconds now);

 private:
  std::map<Rank, Sequence*> by_rank_;
  std::map<uint64_t, Sequence*> by_age_;
  std::optional<SequenceId> promoted_;
  std::optional<Seconds> last_promoted_ended_;
};

}  // namespace cleave
