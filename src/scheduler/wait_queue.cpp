#include "scheduler/wait_queue.h"

#include <limits>

namespace cleave {

void WaitQueue::push(Sequence& sequence) {
  by_rank_.emplace(sequence.rank, &sequence);
  by_age_.emplace(sequence.rank.order, &sequence);
}

void WaitQueue::erase(const Sequence& sequence) {
  by_rank_.erase(sequence.rank);
  by_age_.erase(sequence.rank.order);
}

void WaitQueue::promote_overdue(Seconds now) {
  if (promoted_ || by_age_.empty()) return;
  Sequence& oldest = *by_age_.begin()->second;
  if (now < std::max(oldest.arrival, last_promoted_ended_.value_or(oldest.arrival)) + kPatience) return;
  erase(oldest);
  oldest.rank.priority = std::numeric_limits<int64_t>::min();
  push(oldest);
  promoted_ = oldest.id;
}

void WaitQueue::forget(const Sequence& sequence, Seconds now) {
  erase(sequence);
  if (promoted_ != sequence.id) return;
  promoted_.reset();
  last_promoted_ended_ = now;
}

}  // namespace cleave
