#pragma once

#include <set>
#include <utility>
#include <vector>

#include "cluster/placement/holdings.h"

namespace cleave::placement {

// Which copies may move, and the room for them while they do: a host keeps what it gives up until the new
// host has loaded it.
class Transit {
 public:
  // With `only_new`, the copies that the hosts came with stay where they are.
  Transit(const Holdings& holdings, bool only_new);

  bool may_leave(int expert, int host) const;
  bool has_room(int expert, int host) const { return holdings_.bytes(expert) <= room_[host]; }
  bool may_swap(int a, int a_host, int b, int b_host) const;

  void added(int expert, int host);
  void dropped(int expert, int host) { room_[host] += holdings_.bytes(expert); }
  void moved(int expert, int from, int to);
  void swapped(int a, int a_host, int b, int b_host);

 private:
  bool came_with(int expert, int host) const;
  bool may_go_first(int first, int from, int second, int to) const;

  const Holdings& holdings_;
  bool only_new_;
  std::vector<uint64_t> room_;
  std::set<std::pair<int, int>> lingering_;  // an expert, and the host that has yet to let go of it

  // A host may wait for room that another's loading frees, if that other never waits itself.
  std::vector<bool> waits_;
  std::vector<bool> awaited_;
  std::vector<bool> promised_;  // experts on whose move a host waits
};

}  // namespace cleave::placement
