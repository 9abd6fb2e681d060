#include <gtest/gtest.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <random>

#include "base/elastic_memory.h"
#include "base/error.h"
#include "base/hwloc_topology.h"
#include "base/synthetic_nodes.h"
#include "base/thread_pool.h"

namespace cleave {
namespace {

using Ints = std::vector<int>;

// A synthetic topology is regular, so an irregular one is made from it and read back as XML.
std::shared_ptr<const NumaNodes> edited_nodes(const std::string& description,
                                              const std::function<void(hwloc_topology_t)>& edit) {
  const auto file = std::filesystem::temp_directory_path() / fmt::format("cleave-numa-{}.xml", getpid());
  setenv("HWLOC_SYNTHETIC", description.c_str(), 1);
  const HwlocTopology topology;
  unsetenv("HWLOC_SYNTHETIC");
  edit(topology);
  EXPECT_EQ(hwloc_topology_export_xml(topology, file.c_str(), 0), 0);
  auto nodes = nodes_with("HWLOC_XMLFILE", file);
  std::filesystem::remove(file);
  return nodes;
}

std::shared_ptr<const NumaNodes> nodes_in_cpuset(const std::string& description, const char* cpus) {
  return edited_nodes(description, [&](hwloc_topology_t topology) {
    const HwlocSet allowed;
    hwloc_bitmap_list_sscanf(allowed, cpus);
    EXPECT_EQ(hwloc_topology_allow(topology, allowed, nullptr, HWLOC_ALLOW_FLAG_CUSTOM), 0);
  });
}

Ints cores_of(const std::shared_ptr<const NumaNodes>& nodes) {
  Ints cores(nodes ? nodes->count() : 0);
  for (size_t node = 0; node < cores.size(); ++node) cores[node] = nodes->cores(static_cast<int>(node));
  return cores;
}

Ints nodes_of_threads(const NodePlacement& placement) {
  Ints nodes(placement.threads());
  for (int thread = 0; thread < placement.threads(); ++thread) nodes[thread] = placement.node_of(thread);
  return nodes;
}

// Runs the tasks so that every thread takes one before any goes on, and returns that one's index.
Ints first_tasks(
    ThreadPool& pool, const Ints& ends, const std::function<void(int)>& on_thread = [](int) {}) {
  Ints first(pool.size(), -1);
  std::atomic<int> arrived = 0;
  pool.run_by_node(ends, [&](int index, int thread) {
    if (first[thread] >= 0) return;
    first[thread] = index;
    on_thread(thread);
    for (++arrived; arrived < pool.size();) std::this_thread::yield();
  });
  return first;
}

TEST(NumaNodes, AreThoseWithUsableCores) {
  EXPECT_EQ(synthetic_nodes("pack:2 core:4 pu:2"), nullptr);
  EXPECT_EQ(cores_of(synthetic_nodes("pack:2 numa:2 core:3 pu:2")), (Ints{3, 3, 3, 3}));
  EXPECT_EQ(cores_of(nodes_in_cpuset("numa:3 core:3 pu:2", "0-5,12-13")), (Ints{3, 1}));
  EXPECT_EQ(nodes_in_cpuset("numa:3 core:3 pu:2", "6-11"), nullptr);
}

TEST(NumaNodes, MemoryWithoutCpusIsLeftOut) {
  EXPECT_EQ(cores_of(synthetic_nodes("[numa] pack:2 [numa] [numa] core:4 pu:1")), (Ints{4, 4}));
  EXPECT_EQ(synthetic_nodes("pack:1 [numa] [numa] core:4 pu:1"), nullptr);
}

TEST(NodePlacement, DealsThreadsInProportionToCores) {
  const auto machine = nodes_in_cpuset("numa:2 core:6 pu:1", "0-7");
  for (int offset = 0; offset < 9; ++offset) {
    for (const int threads : {4, 8, 16}) {
      const NodePlacement placement(threads, offset, machine);
      EXPECT_EQ(std::ranges::count(nodes_of_threads(placement), 0), threads / 4 * 3);
      EXPECT_EQ(
          (Ints{placement.share_start(40, 0), placement.share_start(40, 1), placement.share_start(40, 2)}),
          (Ints{0, 30, 40}));
    }
  }
}

// Records the nodes that it is asked for.
struct RecordingNodes final : NumaNodes {
  int count() const override { return 4; }
  int cores(int /*node*/) const override { return 3; }
  void bind_thread(int node) const override { asked.push_back(node); }
  void unbind_thread() const override { asked.push_back(-1); }
  void place(std::span<std::byte> /*memory*/, std::span<const int> nodes) const override {
    asked.insert(asked.end(), nodes.begin(), nodes.end());
  }

  mutable Ints asked;
};

TEST(NodePlacement, WorkersThatShareAMachineFillItEvenly) {
  const auto machine = std::make_shared<RecordingNodes>();
  for (int offset = 0; offset < 12; offset += 3) {
    const NodePlacement worker(3, offset, machine);
    for (int thread = 0; thread < 3; ++thread) worker.prefer({}, worker.node_of(thread));
  }
  EXPECT_EQ(machine->asked, (Ints{0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3}));
}

TEST(NodePlacement, InterleavesOverItsOwnNodesAndBindsOnce) {
  const auto machine = std::make_shared<RecordingNodes>();
  const NodePlacement placement(2, 3, machine);
  placement.interleave({});
  for (int i = 0; i < 2; ++i) placement.bind_thread(1);
  for (int i = 0; i < 2; ++i) placement.unbind_thread();
  EXPECT_EQ(machine->asked, (Ints{0, 3, 3, -1}));
}

TEST(NodePlacement, LeavesASingleNodeToTheSystem) {
  const auto machine = std::make_shared<RecordingNodes>();
  const NodePlacement placement(1, 2, machine);
  placement.bind_thread(0);
  placement.prefer({}, 0);
  placement.interleave({});
  EXPECT_EQ(machine->asked, Ints{});
}

TEST(ThreadPool, ThreadsTakeTheirOwnNodesTasksThenHelp) {
  const auto machine = synthetic_nodes("numa:3 core:2 pu:1");
  ThreadPool pool(NodePlacement(5, 1, machine));
  Ints nodes = first_tasks(pool, {4, 8, 12});
  for (int& task : nodes) task /= 4;
  EXPECT_EQ(nodes, (Ints{1, 2, 0, 1, 2}));

  Ints helped = first_tasks(pool, {0, 5, 5});
  std::ranges::sort(helped);
  EXPECT_EQ(helped, (Ints{0, 1, 2, 3, 4}));
}

TEST(ThreadPool, RunsEachTaskOnceOnSeveralNodes) {
  ThreadPool pool(NodePlacement(4, 0, synthetic_nodes("numa:3 core:2 pu:1")));
  std::minstd_rand random(1);
  for (int round = 0; round < 1000; ++round) {
    Ints ends(random() % 4 == 0 ? 1 : 3);
    int count = 0;
    for (int& end : ends) end = count += static_cast<int>(random() % 4);
    Ints runs(count);
    pool.run_by_node(ends, [&](int index, int /*thread*/) { ++runs[index]; });
    ASSERT_EQ(runs, Ints(count, 1));
  }
}

// Two of this machine's CPUs as a node each, and hwloc really binds. Only node 0 need exist.
class RealBinding : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(sched_getaffinity(0, sizeof before_, &before_), 0);
    cpus_ = affinity();
    if (cpus_.size() < 2) GTEST_SKIP() << "this needs two CPUs";
    cpus_.resize(2);
    setenv("HWLOC_THISSYSTEM", "1", 1);
  }

  void TearDown() override {
    unsetenv("HWLOC_THISSYSTEM");
    sched_setaffinity(0, sizeof before_, &before_);
  }

  std::string description() const {
    return fmt::format("numa:2 core:1 pu:1(indexes={},{})", cpus_[0], cpus_[1]);
  }

  static Ints affinity() {
    cpu_set_t set;
    sched_getaffinity(0, sizeof set, &set);
    Ints cpus;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
    }
    return cpus;
  }

  // The system's own word on the policy of fresh memory, once it has been placed on these nodes.
  static int policy_after_placing(const NumaNodes& machine, const Ints& nodes) {
    const ElasticMemory memory(kHugePageBytes);
    machine.place({memory.data(), memory.size()}, nodes);
    int policy = -1;
    syscall(SYS_get_mempolicy, &policy, nullptr, 0, memory.data(), MPOL_F_ADDR);
    return policy;
  }

  Ints cpus_;
  cpu_set_t before_{};
};

TEST_F(RealBinding, ThreadsKeepToTheirNodes) {
  {
    ThreadPool pool(NodePlacement(3, 1, synthetic_nodes(description())));
    std::vector<Ints> bound(3);
    first_tasks(pool, {1, 3}, [&](int thread) { bound[thread] = affinity(); });
    EXPECT_EQ(bound, (std::vector<Ints>{{cpus_[1]}, {cpus_[0]}, {cpus_[1]}}));
  }
  EXPECT_EQ(affinity(), cpus_);
}

TEST_F(RealBinding, AffinityLeavesNodesOut) {
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(cpus_[1], &one);
  ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
  // With that of a sanitizer's own thread, the process's affinity would still be the whole machine.
  if (std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task")) > 1) GTEST_SKIP();
  EXPECT_EQ(synthetic_nodes(description()), nullptr);
}

TEST_F(RealBinding, MemoryIsOnlyPreferredAndAPolicyOfTheUsersWins) {
  const unsigned long node_zero = 1;
  if (syscall(SYS_set_mempolicy, MPOL_BIND, &node_zero, 64) != 0)
    GTEST_SKIP() << "memory cannot be bound here";
  const auto with_policy = synthetic_nodes(description());
  ASSERT_EQ(syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0), 0);
  EXPECT_EQ(policy_after_placing(*with_policy, {0}), MPOL_DEFAULT);

  const auto machine = synthetic_nodes(description());
  const int policy = policy_after_placing(*machine, {0});
  EXPECT_TRUE(policy == MPOL_PREFERRED || policy == MPOL_PREFERRED_MANY) << policy;
  EXPECT_EQ(policy_after_placing(*machine, {0, 1}), MPOL_INTERLEAVE);

  const auto without_memory = edited_nodes(description(), [](hwloc_topology_t topology) {
    hwloc_get_numanode_obj_by_os_index(topology, 0)->attr->numanode.local_memory = 0;
  });
  EXPECT_EQ(cores_of(without_memory), (Ints{1, 1}));
  EXPECT_EQ(policy_after_placing(*without_memory, {0}), MPOL_DEFAULT);
}

}  // namespace
}  // namespace cleave
