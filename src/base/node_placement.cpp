#include "base/node_placement.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

namespace cleave {
namespace {

constexpr int kUnbound = -1;
thread_local int bound_node = kUnbound;

// Processes that know nothing of each other should not all begin with the same node.
int thread_offset = getpid();

// Read once, before any thread has been bound.
std::shared_ptr<const NumaNodes> process_nodes() {
  static const std::shared_ptr<const NumaNodes> nodes = read_numa_nodes();
  return nodes;
}

// The node of each core, in an order of which any stretch has about the machine's proportions.
std::vector<int> dealing_order(const NumaNodes& machine) {
  std::vector<std::pair<double, int>> turns;
  for (int node = 0; node < machine.count(); ++node) {
    for (int core = 0; core < machine.cores(node); ++core)
      turns.emplace_back((core + 0.5) / machine.cores(node), node);
  }
  std::ranges::sort(turns);
  std::vector<int> order(turns.size());
  std::ranges::transform(turns, order.begin(), &std::pair<double, int>::second);
  return order;
}

}  // namespace

void set_thread_offset(int threads) { thread_offset = threads; }

NodePlacement::NodePlacement(int threads)
    : NodePlacement(threads, thread_offset, threads > 1 ? process_nodes() : nullptr) {}

NodePlacement::NodePlacement(int threads, int offset, std::shared_ptr<const NumaNodes> machine)
    : node_of_thread_(std::max(1, threads)), threads_before_{0} {
  const std::vector<int> order = machine ? dealing_order(*machine) : std::vector{0};
  std::vector<int> dealt(node_of_thread_.size());
  for (size_t thread = 0; thread < dealt.size(); ++thread)
    dealt[thread] = order[(offset + thread) % order.size()];

  for (int node = 0; node < (machine ? machine->count() : 1); ++node) {
    const auto count = static_cast<int>(std::ranges::count(dealt, node));
    if (count == 0) continue;
    for (size_t thread = 0; thread < dealt.size(); ++thread) {
      if (dealt[thread] == node) node_of_thread_[thread] = nodes();
    }
    machine_nodes_.push_back(node);
    threads_before_.push_back(threads_before_.back() + count);
  }
  if (nodes() > 1) machine_ = std::move(machine);
}

void NodePlacement::bind_thread(int node) const {
  if (machine_ && std::exchange(bound_node, machine_nodes_[node]) != machine_nodes_[node])
    machine_->bind_thread(machine_nodes_[node]);
}

void NodePlacement::unbind_thread() const {
  if (machine_ && std::exchange(bound_node, kUnbound) != kUnbound) machine_->unbind_thread();
}

void NodePlacement::prefer(std::span<std::byte> memory, int node) const {
  if (machine_) machine_->place(memory, std::span(machine_nodes_).subspan(node, 1));
}

void NodePlacement::interleave(std::span<std::byte> memory) const {
  if (machine_) machine_->place(memory, machine_nodes_);
}

}  // namespace cleave
