#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/numa_nodes.h"

namespace cleave {

// Says how many threads the machine's other workers have been dealt, so that this process's go on from there.
// Unless it is told, a process starts at a place of its own choosing. Call it before making any pool.
void set_thread_offset(int threads);

// The NUMA node of each thread of a pool. Threads are dealt to the nodes in turn, in proportion to their
// cores. Only nodes that get a thread are counted here, and if that is one, nothing is bound or placed.
class NodePlacement {
 public:
  // On this process's nodes. The same number of threads always gets the same placement.
  explicit NodePlacement(int threads);

  // `machine` is null for a single node.
  NodePlacement(int threads, int offset, std::shared_ptr<const NumaNodes> machine);

  int threads() const { return static_cast<int>(node_of_thread_.size()); }
  int nodes() const { return static_cast<int>(threads_before_.size()) - 1; }
  int node_of(int thread) const { return node_of_thread_[thread]; }

  // Where a node's share of some units starts, and the share of the node before it ends.
  int share_start(int units, int node) const {
    return static_cast<int>((int64_t{units} * threads_before_[node] + threads() / 2) / threads());
  }

  // These act on the calling thread, and cost next to nothing if it is already where it should be.
  void bind_thread(int node) const;
  void unbind_thread() const;

  // For memory that starts at a page's edge and has not been written yet.
  void prefer(std::span<std::byte> memory, int node) const;
  void interleave(std::span<std::byte> memory) const;

 private:
  std::shared_ptr<const NumaNodes> machine_;  // null if there is one node
  std::vector<int> machine_nodes_;            // the machine's number for each of ours
  std::vector<int> node_of_thread_;
  std::vector<int> threads_before_;
};

}  // namespace cleave
