#pragma once

#include <map>
#include <optional>
#include <utility>

#include "scheduler/sequence.h"

namespace cleave {

// The sequences that wait for a seat or for memory, best rank first. So that a stream of urgent requests
// cannot starve the others, the one that has waited longest is now and then promoted above every priority
// until it ends.
class WaitQueue {
 public:
  // How long a sequence waits before it may be promoted, and the pause from one's end to the next promotion.
  static constexpr Seconds kPatience = 30;

  size_t size() const { return by_rank_.size(); }
  Sequence* front() const { return by_rank_.empty() ? nullptr : by_rank_.begin()->second; }

  // The second in the queue, if the first was promoted.
  Sequence* behind_promoted() const;

  // How many have left the queue ahead of the promoted one.
  int passes() const { return passes_; }

  void push(Sequence& sequence, Seconds now);
  void take(Sequence& sequence, Seconds now);

  void promote_overdue(Seconds now);

  // For every sequence that ends, waiting or not.
  void forget(const Sequence& sequence, Seconds now);

 private:
  void erase(const Sequence& sequence);

  std::map<Rank, Sequence*> by_rank_;
  std::map<std::pair<Seconds, uint64_t>, Sequence*> by_wait_;
  std::optional<SequenceId> promoted_;
  int passes_ = 0;
  std::optional<Seconds> last_promoted_ended_;
};

}  // namespace cleave
