#include "base/numa_nodes.h"

#include <algorithm>
#include <cerrno>
#include <string>
#include <utility>
#include <vector>

#include "base/hwloc_topology.h"
#include "base/log.h"

namespace cleave {
namespace {

// As numactl's --membind, --preferred and --interleave give. EINVAL is for one that hwloc has no name for.
bool has_memory_policy(const HwlocTopology& topology) {
  hwloc_membind_policy_t policy{};
  if (hwloc_get_membind(topology, HwlocSet(), &policy, HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET) != 0)
    return errno == EINVAL;
  return policy == HWLOC_MEMBIND_BIND || policy == HWLOC_MEMBIND_INTERLEAVE;
}

// Memory with no CPUs of its own, such as CXL or HBM, is listed as near to those of other nodes. It has a
// wider set of them or a higher number, so in this order each CPU meets its own node first.
std::vector<hwloc_obj_t> nearest_first(const HwlocTopology& topology) {
  std::vector<hwloc_obj_t> nodes;
  for (hwloc_obj_t node = nullptr;
       (node = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_NUMANODE, node)) != nullptr;) {
    nodes.push_back(node);
  }
  std::ranges::sort(nodes, {}, [](hwloc_obj_t node) {
    return std::pair(hwloc_bitmap_weight(node->cpuset), node->os_index);
  });
  return nodes;
}

class HwlocNodes final : public NumaNodes {
 public:
  HwlocNodes() {
    const HwlocSet left = topology_.usable_cpus();
    for (hwloc_obj_t node : nearest_first(topology_)) {
      HwlocSet cpus;
      hwloc_bitmap_and(cpus, left, node->cpuset);
      if (hwloc_bitmap_iszero(cpus) != 0) continue;
      hwloc_bitmap_andnot(left, left, cpus);
      const bool has_memory =
          node->attr->numanode.local_memory > 0 &&
          hwloc_bitmap_isset(hwloc_topology_get_allowed_nodeset(topology_), node->os_index) != 0;
      const int cores = topology_.count_cores(cpus);
      nodes_.push_back({node->os_index, std::move(cpus), cores, has_memory});
    }
    std::ranges::sort(nodes_, {}, &Node::id);
    follows_policy_ = count() > 1 && has_memory_policy(topology_);
  }

  int count() const override { return static_cast<int>(nodes_.size()); }
  int cores(int node) const override { return nodes_[node].cores; }

  void bind_thread(int node) const override {
    hwloc_set_cpubind(topology_, nodes_[node].cpus, HWLOC_CPUBIND_THREAD);
  }

  void unbind_thread() const override { hwloc_set_cpubind(topology_, usable_cpus_, HWLOC_CPUBIND_THREAD); }

  void place(std::span<std::byte> memory, std::span<const int> nodes) const override {
    const HwlocSet ids;
    for (const int node : nodes) {
      if (nodes_[node].has_memory) hwloc_bitmap_set(ids, nodes_[node].id);
    }
    if (follows_policy_ || hwloc_bitmap_iszero(ids) != 0) return;
    // Without HWLOC_MEMBIND_STRICT, to bind is only to prefer.
    hwloc_set_area_membind(topology_, memory.data(), memory.size(), ids,
                           nodes.size() > 1 ? HWLOC_MEMBIND_INTERLEAVE : HWLOC_MEMBIND_BIND,
                           HWLOC_MEMBIND_BYNODESET);
  }

  std::string describe() const {
    std::string text;
    for (const Node& node : nodes_) {
      text += fmt::format("{}{} on node {}{}", text.empty() ? "" : ", ", node.cores, node.id,
                          node.has_memory ? "" : " (no memory)");
    }
    return text + (follows_policy_ ? "; memory follows the policy that the process was started with" : "");
  }

 private:
  struct Node {
    unsigned id;
    HwlocSet cpus;
    int cores;
    bool has_memory;
  };

  HwlocTopology topology_;
  HwlocSet usable_cpus_ = topology_.usable_cpus();
  std::vector<Node> nodes_;
  bool follows_policy_ = false;
};

}  // namespace

std::shared_ptr<const NumaNodes> read_numa_nodes() {
  auto nodes = std::make_shared<const HwlocNodes>();
  if (nodes->count() <= 1) return nullptr;
  log::info("Cores by NUMA node: {}", nodes->describe());
  return nodes;
}

}  // namespace cleave
