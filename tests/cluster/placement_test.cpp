#include "cluster/placement.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

namespace cleave {
namespace {

constexpr uint64_t kSize = 1000;
constexpr uint64_t kAmple = uint64_t{1} << 40;

struct Pool {
  std::vector<ExpertDemand> experts;
  std::vector<ExpertHost> hosts;
  int replicas = 1;
  std::mt19937 random{1};

  Pool(int layers, int per_layer, int host_count) : hosts(host_count, {kAmple}) {
    for (int i = 0; i < layers * per_layer; ++i) experts.push_back({i / per_layer, kSize});
  }

  std::vector<std::vector<int>> layers() const {
    std::vector<std::vector<int>> members(experts.back().layer + 1);
    for (int e = 0; e < std::ssize(experts); ++e) members[experts[e].layer].push_back(e);
    return members;
  }

  // An exponent of 0 is uniform, and a large one gives one expert everything.
  void load_zipf(double exponent, double calls_per_layer = 1e6) {
    for (std::vector<int>& layer : layers()) {
      std::shuffle(layer.begin(), layer.end(), random);
      double sum = 0;
      for (size_t rank = 0; rank < layer.size(); ++rank) sum += std::pow(rank + 1, -exponent);
      for (size_t rank = 0; rank < layer.size(); ++rank) {
        experts[layer[rank]].load = std::round(calls_per_layer * std::pow(rank + 1, -exponent) / sum);
      }
    }
  }

  uint64_t bytes(const std::vector<int>& held) const {
    uint64_t sum = 0;
    for (const int expert : held) sum += experts[expert].bytes;
    return sum;
  }

  std::vector<std::vector<int>> holders() const {
    std::vector<std::vector<int>> found(experts.size());
    for (int host = 0; host < std::ssize(hosts); ++host) {
      for (const int expert : hosts[host].experts) found[expert].push_back(host);
    }
    return found;
  }

  size_t copies() const {
    size_t sum = 0;
    for (const ExpertHost& host : hosts) sum += host.experts.size();
    return sum;
  }

  // Carries out a change as workers would: one loads when it has room, and lets go of an expert only once
  // a host that keeps it has it. False if they get stuck.
  bool can_reach(const Placement& target) const {
    std::vector<std::set<int>> loaded;
    loaded.reserve(hosts.size());
    for (const ExpertHost& host : hosts) loaded.emplace_back(host.experts.begin(), host.experts.end());
    for (bool progress = true; progress;) {
      progress = false;
      std::vector<bool> is_safe(experts.size());
      for (size_t h = 0; h < hosts.size(); ++h) {
        for (const int expert : target[h]) is_safe[expert] = is_safe[expert] || loaded[h].contains(expert);
      }
      for (size_t h = 0; h < hosts.size(); ++h) {
        std::erase_if(loaded[h],
                      [&](int e) { return is_safe[e] && !std::ranges::binary_search(target[h], e); });
        uint64_t used = bytes({loaded[h].begin(), loaded[h].end()});
        for (const int expert : target[h]) {
          if (used + experts[expert].bytes > hosts[h].capacity_bytes || !loaded[h].insert(expert).second)
            continue;
          used += experts[expert].bytes;
          progress = true;
        }
      }
    }
    return std::ranges::equal(loaded, target, std::ranges::equal);
  }

  // Returns how many copies have to be loaded, or -1 if nothing at all changed.
  int place() {
    const std::optional<Placement> placement = place_experts(experts, hosts, replicas);
    if (!placement) throw std::runtime_error("the experts did not fit");
    int loads = 0;
    bool changed = false;
    for (size_t h = 0; h < hosts.size(); ++h) {
      const std::vector<int>& held = placement->at(h);
      EXPECT_EQ(std::ranges::adjacent_find(held, std::greater_equal()), held.end());
      EXPECT_LE(bytes(held), hosts[h].capacity_bytes);
      for (const int expert : held) loads += std::ranges::binary_search(hosts[h].experts, expert) ? 0 : 1;
      changed = changed || held != hosts[h].experts;
      hosts[h].experts = held;
    }
    EXPECT_TRUE(std::ranges::none_of(holders(), &std::vector<int>::empty));
    return changed ? loads : -1;
  }

  bool settles() {
    for (int round = 0; round < 16; ++round) {
      if (place() < 0) return true;
    }
    return false;
  }

  // The busiest host against its share, in all and on average over layers. Replicated experts' calls go, a
  // few at a time, to the host with the least to do in that layer.
  std::pair<double, double> busiest() const {
    constexpr int kParts = 200;
    const auto where = holders();
    const auto peak = [&](const std::vector<double>& seconds) {
      double work = 0;
      double speed = 0;
      for (size_t h = 0; h < hosts.size(); ++h) {
        work += seconds[h] * hosts[h].speed;
        speed += hosts[h].speed;
      }
      return std::ranges::max(seconds) / (work / speed);
    };
    std::vector<double> total(hosts.size());
    double layer_peaks = 0;
    for (const std::vector<int>& layer : layers()) {
      std::vector<double> seconds(hosts.size());
      std::vector<int> replicated;
      const auto route = [&](int e, double part) {
        const int host = std::ranges::min(where[e], {}, [&](int h) { return seconds[h]; });
        seconds[host] += part * experts[e].load * static_cast<double>(experts[e].bytes) / hosts[host].speed;
      };
      for (const int e : layer) where[e].size() == 1 ? route(e, 1) : replicated.push_back(e);
      for (int part = 0; part < kParts; ++part) {
        for (const int e : replicated) route(e, 1.0 / kParts);
      }
      layer_peaks += peak(seconds);
      std::ranges::transform(total, seconds, total.begin(), std::plus());
    }
    return {peak(total), layer_peaks / (experts.back().layer + 1)};
  }
};

TEST(Placement, EqualHostsHoldEqualPartsOfEachLayer) {
  for (const auto& [per_layer, hosts] : {std::pair(32, 1), {32, 3}, {32, 7}, {4, 9}, {1, 4}, {1, 40}}) {
    Pool pool(24, per_layer, hosts);
    pool.place();
    EXPECT_EQ(pool.copies(), pool.experts.size());
    for (const ExpertHost& host : pool.hosts) {
      EXPECT_NEAR(host.experts.size(), 24.0 * per_layer / hosts, 1);
      for (int layer = 0; layer < 24; ++layer) {
        EXPECT_NEAR(std::ranges::count(host.experts, layer, [&](int e) { return pool.experts[e].layer; }),
                    1.0 * per_layer / hosts, 1);
      }
    }
    EXPECT_EQ(pool.place(), -1);
  }
}

TEST(Placement, SlowerAndSmallerHostsGetLess) {
  Pool pool(12, 32, 3);
  pool.hosts[0].speed = 3;
  pool.hosts[2].capacity_bytes = 24 * kSize;
  pool.place();
  EXPECT_NEAR(pool.hosts[0].experts.size(), 270, 2);
  EXPECT_NEAR(pool.hosts[1].experts.size(), 90, 2);
  EXPECT_GE(pool.hosts[2].experts.back(), 11 * 32) << "the small host should serve late layers too";
}

TEST(Placement, RefusesOnlyWhatDoesNotFit) {
  Pool pool(2, 4, 2);
  EXPECT_FALSE(place_experts(pool.experts, {}, 1));
  pool.hosts = {{5 * kSize}, {3 * kSize - 1}};
  EXPECT_FALSE(place_experts(pool.experts, pool.hosts, 1));
  pool.hosts[1].capacity_bytes += 1;
  EXPECT_TRUE(place_experts(pool.experts, pool.hosts, 2));
  // The large one fits only once the small ones share a host.
  EXPECT_EQ(place_experts({{0, 4}, {1, 2}, {1, 2}}, {{4, 1, {1}}, {4, 1, {2}}}, 1), (Placement{{0}, {1, 2}}));
}

TEST(Placement, KeepsTheFloorAsFarAsHostsAllow) {
  Pool pool(6, 8, 1);
  pool.replicas = 3;
  for (size_t hosts = 1; hosts <= 5; ++hosts) {
    pool.hosts.resize(hosts, {kAmple});
    ASSERT_TRUE(pool.settles());
    for (const auto& holders : pool.holders()) EXPECT_EQ(holders.size(), std::min<size_t>(hosts, 3));
    EXPECT_NEAR(pool.hosts.back().experts.size(), 1.0 * pool.copies() / hosts, 1);
  }
}

TEST(Placement, ALostHostsExpertsMoveAndNoOthers) {
  for (const double exponent : {0.0, 1.0}) {
    Pool pool(12, 16, 4);
    pool.load_zipf(exponent);
    ASSERT_TRUE(pool.settles());
    pool.hosts.pop_back();
    const std::vector<ExpertHost> before = pool.hosts;
    pool.place();
    for (int h = 0; h < 3; ++h) EXPECT_TRUE(std::ranges::includes(pool.hosts[h].experts, before[h].experts));
    EXPECT_LT(pool.busiest().first, 1.06);
  }
}

TEST(Placement, ReplicasMakeWayForLostExperts) {
  Pool pool(4, 8, 4);
  pool.replicas = 2;
  for (ExpertHost& host : pool.hosts) host.capacity_bytes = 16 * kSize;
  pool.place();
  const auto before = pool.hosts;
  for (size_t partner = 1; partner < 4; ++partner) {
    pool.hosts = {before[0], before[partner]};
    const auto lost = std::ranges::count_if(pool.holders(), &std::vector<int>::empty);
    EXPECT_EQ(std::max(0, pool.place()), lost);
  }
}

TEST(Placement, ANewHostGetsItsShareAndLittleElseMoves) {
  for (const double calls : {0.0, 20.0, 1e6}) {
    Pool pool(24, 32, 3);
    pool.load_zipf(0.3, calls);
    ASSERT_TRUE(pool.settles());
    pool.hosts.push_back({kAmple});
    EXPECT_LT(pool.place(), 192 * 1.2);
    EXPECT_NEAR(pool.hosts.back().experts.size(), 192, 10);
  }
}

TEST(Placement, SamplingNoiseMovesNothing) {
  for (const double exponent : {0.0, 1.0}) {
    Pool pool(24, 32, 4);
    pool.load_zipf(exponent);
    ASSERT_TRUE(pool.settles());
    const std::vector<ExpertDemand> truth = pool.experts;
    for (const double scale : {2e-6, 1e-5, 1e-4, 1e-3, 1e-2}) {
      for (int round = 0; round < 4; ++round) {
        for (size_t e = 0; e < truth.size(); ++e) {
          pool.experts[e].load = std::poisson_distribution(truth[e].load * scale)(pool.random);
        }
        EXPECT_EQ(pool.place(), -1) << exponent << " " << scale;
      }
    }
  }
}

TEST(Placement, BalancesSkewWithFewReplicasThatGoWhenItEnds) {
  for (const int hosts : {2, 3, 5, 8}) {
    for (const double exponent : {0.7, 1.2, 2.0, 50.0}) {
      SCOPED_TRACE(testing::Message() << hosts << " hosts, exponent " << exponent);
      Pool pool(24, 32, hosts);
      pool.place();
      pool.load_zipf(exponent);
      pool.place();
      EXPECT_LT(pool.busiest().first, 1.05);
      ASSERT_TRUE(pool.settles());
      EXPECT_LT(pool.busiest().first, 1.05);
      EXPECT_LT(pool.busiest().second, hosts <= 3 || exponent < 2 ? 1.12 : 2.1);
      EXPECT_LT(pool.copies(), 768 * 1.14);
      pool.load_zipf(0);
      ASSERT_TRUE(pool.settles());
      EXPECT_EQ(pool.copies(), 768);
      EXPECT_LT(pool.busiest().first, 1.05);
    }
  }
}

TEST(Placement, BalancesModelsOfFewExperts) {
  for (const auto& [layers, per_layer, hosts] :
       {std::tuple(2, 4, 3), {2, 8, 2}, {4, 8, 4}, {32, 8, 12}, {4, 1, 3}, {30, 1, 4}}) {
    for (const double exponent : {1.0, 50.0}) {
      SCOPED_TRACE(testing::Message() << layers << " x " << per_layer << " on " << hosts << ", " << exponent);
      Pool pool(layers, per_layer, hosts);
      pool.place();
      pool.load_zipf(exponent);
      ASSERT_TRUE(pool.settles());
      EXPECT_LT(pool.busiest().first, 1.08);
      EXPECT_GT(std::ranges::count(pool.holders(), 1, &std::vector<int>::size), layers * per_layer / 4);
    }
  }
}

TEST(Placement, SwapsOnlyWhereOneOfTheTwoHasRoom) {
  Pool pool(1, 4, 2);
  pool.hosts = {{2 * kSize, 1, {0, 1}}, {2 * kSize, 1, {2, 3}}};
  pool.experts[0].load = pool.experts[1].load = 12000;
  pool.experts[2].load = pool.experts[3].load = 8000;
  EXPECT_EQ(pool.place(), -1);
  pool.hosts[0].capacity_bytes += kSize;
  EXPECT_EQ(pool.place(), 2);
  EXPECT_DOUBLE_EQ(pool.busiest().first, 1);
}

TEST(Placement, RandomPoolsSettleByStepsThatWorkersCanTake) {
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
    const int layers = between(1, 12);
    const int per_layer = between(1, 16);
    Pool pool(layers, per_layer, between(1, 7));
    pool.replicas = between(1, 4) == 1 ? 2 : 1;
    uint64_t total = 0;
    for (ExpertDemand& expert : pool.experts)
      total += expert.bytes = kSize * (1 + expert.layer % 3 * (seed % 2));
    for (ExpertHost& host : pool.hosts) {
      host = {total * between(100, 250) / 100 / pool.hosts.size() + 3 * kSize, between(1, 4) / 2.0};
    }
    pool.place();
    for (int phase = 0; phase < 3; ++phase) {
      pool.load_zipf(between(0, 4) / 2.0);
      if (phase == 1) pool.hosts.push_back({total});
      EXPECT_TRUE(pool.can_reach(*place_experts(pool.experts, pool.hosts, pool.replicas)));
      EXPECT_TRUE(pool.settles());
    }
  }
}

TEST(Placement, BalancesALargeModelOnUnequalHosts) {
  Pool pool(60, 384, 32);
  for (int h = 0; h < 8; ++h) pool.hosts[h].speed = 2;
  pool.place();
  pool.load_zipf(1, 1e7);
  pool.place();
  EXPECT_LT(pool.busiest().first, 1.05);
  EXPECT_LT(pool.busiest().second, 1.2);
  EXPECT_LT(pool.copies(), 60 * 384 * 1.11);
}

}  // namespace
}  // namespace cleave
