#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace cleave {

// The NUMA nodes on which this process may run, numbered from 0. Binding and placing only gain speed, so they
// do nothing where the system refuses, as many containers do.
class NumaNodes {
 public:
  virtual ~NumaNodes() = default;

  virtual int count() const = 0;
  virtual int cores(int node) const = 0;

  // Keeps the calling thread on the node's CPUs, or frees it to run on every node's.
  virtual void bind_thread(int node) const = 0;
  virtual void unbind_thread() const = 0;

  // Pages that are first written later come from these nodes in turn, or from others when they are full.
  // Nodes without memory are left out, and a policy that the process was started with has the last word.
  virtual void place(std::span<std::byte> memory, std::span<const int> nodes) const = 0;
};

// Null unless there are several.
std::shared_ptr<const NumaNodes> read_numa_nodes();

}  // namespace cleave
