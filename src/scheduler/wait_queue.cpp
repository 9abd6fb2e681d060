#include "scheduler/wait_queue.h"

#include <iterator>
#include <limits>

namespace cleave {

Sequence* WaitQueue::behind_promoted() const {
  return size() > 1 && front()->id == promoted_ ? std::next(by_rank_.begin())->second : nullptr;
}

// Stays add up, or a sequence that is preempted again and again might never be promoted.
void WaitQueue::push(Sequence& sequence, Seconds now) {
  sequence.queued = now - sequence.waited;
  by_rank_.emplace(sequence.rank, &sequence);
  by_wait_.emplace(std::pair(sequence.queued, sequence.rank.order), &sequence);
}

void WaitQueue::take(Sequence& sequence, Seconds now) {
  if (&sequence != front()) ++passes_;
  sequence.waited = now - sequence.queued;
  erase(sequence);
}

void WaitQueue::erase(const Sequence& sequence) {
  by_rank_.erase(sequence.rank);
  by_wait_.erase({sequence.queued, sequence.rank.order});
}

void WaitQueue::promote_overdue(Seconds now) {
  if (promoted_ || by_wait_.empty()) return;
  Sequence& longest = *by_wait_.begin()->second;
  if (now < std::max(longest.queued, last_promoted_ended_.value_or(longest.queued)) + kPatience) return;
  by_rank_.erase(longest.rank);
  longest.rank.priority = std::numeric_limits<int64_t>::min();
  by_rank_.emplace(longest.rank, &longest);
  promoted_ = longest.id;
  passes_ = 0;
}

void WaitQueue::forget(const Sequence& sequence, Seconds now) {
  erase(sequence);
  if (promoted_ != sequence.id) return;
  promoted_.reset();
  last_promoted_ended_ = now;
}

}  // namespace cleave
