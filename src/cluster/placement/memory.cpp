#include "cluster/placement/memory.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <tuple>

namespace cleave::placement {
namespace {

constexpr double kQuotaTolerance = 0.05;
constexpr double kWellInside = 0.6;  // of that tolerance

std::vector<int> indices(int count) {
  std::vector<int> all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

template <class Key>
std::vector<int> hosts_by(const Holdings& holdings, const Key& key) {
  std::vector<int> hosts = indices(holdings.hosts());
  std::ranges::stable_sort(hosts, {}, key);
  return hosts;
}

double held_bytes(const Holdings& holdings, int host) {
  return static_cast<double>(holdings.totals()[host].bytes);
}

// Drops copies, leaving `keep` or more of each expert, until the host has `wanted` bytes free. Drops none if
// it cannot. It begins at `first_layer`, where the newcomer belongs, so that layers stay evenly spread.
bool make_room(Holdings& holdings, int host, uint64_t wanted, int keep, int first_layer) {
  const uint64_t capacity = holdings.host(host).capacity_bytes;
  uint64_t needed = holdings.totals()[host].bytes + wanted;
  const auto& layers = holdings.layers();
  std::vector<int> victims;
  for (size_t i = 0; i < layers.size() && needed > capacity; ++i) {
    const Holdings::Layer& layer = layers[(first_layer + i) % layers.size()];
    if (keep > 0 && layer.replicated.empty()) continue;
    if (keep == holdings.floor() && layer.surplus_bytes == 0) continue;
    for (const int expert : layer.held[host]) {
      if (needed <= capacity || holdings.copies(expert) <= keep) continue;
      victims.push_back(expert);
      needed -= holdings.bytes(expert);
    }
  }
  if (needed > capacity) return false;
  for (const int expert : victims) holdings.remove(expert, host);
  return true;
}

bool add_copy(Holdings& holdings, const Quotas& quotas, int expert, bool tightly) {
  const int layer = holdings.layer_of(expert);
  const uint64_t bytes = holdings.bytes(expert);
  const auto rank = [&](int host) {
    const uint64_t held = holdings.totals()[host].bytes;
    if (tightly) return static_cast<double>(holdings.host(host).capacity_bytes - held);
    return quotas.fill(host,
                       static_cast<double>(held + holdings.layers()[layer].tallies[host].bytes + bytes));
  };
  std::optional<int> best;
  for (int host = 0; host < holdings.hosts(); ++host) {
    if (holdings.totals()[host].bytes + bytes > holdings.host(host).capacity_bytes) continue;
    if (holdings.find(expert, host) == nullptr && (!best || rank(host) < rank(*best))) best = host;
  }
  // Only an expert's first copy may cost another expert a copy within the floor.
  for (const int keep : {holdings.floor(), holdings.copies(expert) == 0 ? 1 : holdings.floor()}) {
    for (int host = 0; host < holdings.hosts() && !best; ++host) {
      if (holdings.find(expert, host) == nullptr && make_room(holdings, host, bytes, keep, layer))
        best = host;
    }
  }
  if (best) holdings.add(expert, *best);
  return best.has_value();
}

// From the layer in which the two differ most, the expert whose work is most typical of the giver's there.
std::optional<int> choose_gift(const Holdings& holdings, const Transit& transit, const Quotas& quotas,
                               int rich, int poor) {
  const double rich_fill = quotas.fill(rich, held_bytes(holdings, rich));
  std::optional<int> gift;
  double widest = 0;
  for (const Holdings::Layer& layer : holdings.layers()) {
    const double gap = quotas.fill(rich, static_cast<double>(layer.tallies[rich].bytes)) -
                       quotas.fill(poor, static_cast<double>(layer.tallies[poor].bytes));
    if (gap <= widest) continue;
    const double typical = layer.tallies[rich].work / static_cast<double>(layer.held[rich].size());
    std::optional<double> nearest;
    for (const int expert : layer.held[rich]) {
      const double distance = std::abs(holdings.find(expert, rich)->work - typical);
      if (nearest && distance >= *nearest) continue;
      const double after = held_bytes(holdings, poor) + static_cast<double>(holdings.bytes(expert));
      // The margin keeps rounding from passing an expert between equals.
      if (quotas.fill(poor, after) * (1 + 1e-9) >= rich_fill || holdings.find(expert, poor) != nullptr ||
          !transit.has_room(expert, poor) || !transit.may_leave(expert, rich)) {
        continue;
      }
      nearest = distance;
      gift = expert;
      widest = gap;
      if (distance == 0) break;
    }
  }
  return gift;
}

}  // namespace

Quotas::Quotas(const Holdings& holdings) : quotas_(holdings.hosts()) {
  double once = 0;
  double left = 0;
  for (const Holdings::Layer& layer : holdings.layers()) {
    once += static_cast<double>(layer.bytes);
    left += static_cast<double>(layer.bytes * holdings.floor());
  }
  mean_expert_bytes_ = once / holdings.experts();
  const auto most = [&](int host) {
    return std::min(once, static_cast<double>(holdings.host(host).capacity_bytes));
  };
  double speed = 0;
  for (int host = 0; host < holdings.hosts(); ++host) speed += holdings.host(host).speed;
  for (const int host : hosts_by(holdings, [&](int h) { return most(h) / holdings.host(h).speed; })) {
    const double quota = std::min(most(host), left * holdings.host(host).speed / speed);
    quotas_[host] = std::max(quota, 1e-9);
    left -= quota;
    speed -= holdings.host(host).speed;
  }
}

double Quotas::deviation(const Holdings& holdings, int host, double more_bytes) const {
  const double excess = held_bytes(holdings, host) + more_bytes - quotas_[host];
  return std::max({0.0, -excess, excess - static_cast<double>(holdings.spare_bytes(host))}) /
         (kQuotaTolerance * quotas_[host] + mean_expert_bytes_);
}

bool Quotas::allow(const Holdings& holdings, int host, double more_bytes) const {
  return held_bytes(holdings, host) + more_bytes > 0 &&
         deviation(holdings, host, more_bytes) <= std::max(kWellInside, deviation(holdings, host));
}

void shed_excess(Holdings& holdings) {
  for (int host = 0; host < holdings.hosts(); ++host) {
    for (const int keep : {holdings.floor(), 1, 0}) {
      if (make_room(holdings, host, 0, keep, 0)) break;
    }
  }
}

Repair add_missing(Holdings& holdings, bool tightly) {
  std::vector<int> lacking = indices(holdings.experts());
  std::erase_if(lacking, [&](int expert) { return holdings.copies(expert) >= holdings.floor(); });
  std::ranges::stable_sort(lacking, std::greater(), [&](int expert) {
    return std::tuple(holdings.bytes(expert), -holdings.layer_of(expert), holdings.calls(expert));
  });
  const Quotas quotas(holdings);
  Repair repair;
  for (int wanted = 1; wanted <= holdings.floor(); ++wanted) {
    for (const int expert : lacking) {
      if (holdings.copies(expert) != wanted - 1) continue;
      if (add_copy(holdings, quotas, expert, tightly)) {
        repair.added = true;
      } else if (wanted == 1) {
        return {.fits = false};
      }
    }
  }
  return repair;
}

void even_out_bytes(Holdings& holdings, Transit& transit) {
  const Quotas quotas(holdings);
  std::vector<bool> far(holdings.hosts());
  for (int host = 0; host < holdings.hosts(); ++host) {
    far[host] = held_bytes(holdings, host) == 0 || quotas.deviation(holdings, host) > 1;
  }
  // Pairs that had nothing to pass are not searched again.
  std::vector<std::vector<bool>> spent(holdings.hosts(), std::vector<bool>(holdings.hosts()));
  const auto pass_one = [&] {
    const auto order =
        hosts_by(holdings, [&](int host) { return quotas.fill(host, held_bytes(holdings, host)); });
    for (auto poor = order.begin(); poor != order.end(); ++poor) {
      for (auto rich = order.end() - 1; rich != poor; --rich) {
        if (spent[*rich][*poor] || !(far[*rich] || far[*poor])) continue;
        if (const std::optional<int> gift = choose_gift(holdings, transit, quotas, *rich, *poor)) {
          holdings.move(*gift, *rich, *poor);
          transit.moved(*gift, *rich, *poor);
          return true;
        }
        spent[*rich][*poor] = true;
      }
    }
    return false;
  };
  while (pass_one()) {
  }
}

}  // namespace cleave::placement
