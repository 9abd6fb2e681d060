#include "cluster/placement/transit.h"

#include <algorithm>

namespace cleave::placement {

Transit::Transit(const Holdings& holdings, bool only_new)
    : holdings_(holdings),
      only_new_(only_new),
      waits_(holdings.hosts()),
      awaited_(holdings.hosts()),
      promised_(holdings.experts()) {
  for (int host = 0; host < holdings.hosts(); ++host) {
    room_.push_back(holdings.host(host).capacity_bytes - holdings.totals()[host].bytes);
  }
}

bool Transit::came_with(int expert, int host) const {
  return std::ranges::binary_search(holdings_.host(host).experts, expert);
}

bool Transit::may_leave(int expert, int host) const {
  return !promised_[expert] && !(only_new_ && came_with(expert, host));
}

bool Transit::may_go_first(int first, int from, int second, int to) const {
  return has_room(first, to) && !waits_[to] && !awaited_[from] &&
         holdings_.bytes(second) <= room_[from] + holdings_.bytes(first);
}

bool Transit::may_swap(int a, int a_host, int b, int b_host) const {
  return (has_room(a, b_host) && has_room(b, a_host)) || may_go_first(a, a_host, b, b_host) ||
         may_go_first(b, b_host, a, a_host);
}

void Transit::added(int expert, int host) {
  if (lingering_.erase({expert, host}) == 0) room_[host] -= holdings_.bytes(expert);
}

void Transit::moved(int expert, int from, int to) {
  added(expert, to);
  if (came_with(expert, from)) {
    lingering_.emplace(expert, from);
  } else {
    dropped(expert, from);
  }
}

void Transit::swapped(int a, int a_host, int b, int b_host) {
  if (!has_room(a, b_host)) {
    std::swap(a, b);
    std::swap(a_host, b_host);
  }
  moved(a, a_host, b_host);
  if (!has_room(b, a_host)) {
    lingering_.erase({a, a_host});
    dropped(a, a_host);
    waits_[a_host] = awaited_[b_host] = promised_[a] = true;
  }
  moved(b, b_host, a_host);
}

}  // namespace cleave::placement
