#include "cluster/placement/holdings.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

namespace cleave::placement {
namespace {

constexpr int kMaxSweeps = 40;
constexpr double kSettled = 0.002;  // of a host's part of a layer

}  // namespace

Holdings::Holdings(std::span<const ExpertDemand> experts, std::span<const ExpertHost> hosts, int floor)
    : experts_(experts),
      hosts_(hosts),
      floor_(floor),
      copies_(experts.size()),
      totals_(hosts.size()),
      spare_bytes_(hosts.size()) {
  std::map<int, int> indices;
  for (int expert = 0; expert < std::ssize(experts); ++expert) {
    const auto [entry, is_new] = indices.try_emplace(experts[expert].layer, layers_.size());
    if (is_new) layers_.push_back({.held = Placement(hosts.size()), .tallies = totals_});
    layer_of_.push_back(entry->second);
    Layer& layer = layers_[entry->second];
    layer.experts.push_back(expert);
    layer.bytes += bytes(expert);
    layer.calls += calls(expert);
    layer.work += work(expert);
  }
}

const Holdings::Copy* Holdings::find(int expert, int host) const {
  const auto found = std::ranges::find(copies_[expert], host, &Copy::host);
  return found == copies_[expert].end() ? nullptr : &*found;
}

void Holdings::add(int expert, int host) {
  Layer& layer = layers_[layer_of(expert)];
  count_spares(expert, -1);
  Copy& copy = copies_[expert].emplace_back(Copy{host});
  count_spares(expert, 1);
  if (copies(expert) == 1) assign(expert, copy, work(expert));
  if (copies(expert) == 2) layer.replicated.push_back(expert);
  if (copies(expert) > floor_) layer.surplus_bytes += bytes(expert);
  layer.held[host].push_back(expert);
  layer.tallies[host].bytes += bytes(expert);
  totals_[host].bytes += bytes(expert);
}

void Holdings::remove(int expert, int host) {
  Layer& layer = layers_[layer_of(expert)];
  if (copies(expert) == 2) std::erase(layer.replicated, expert);
  if (copies(expert) > floor_) layer.surplus_bytes -= bytes(expert);
  std::vector<Copy>& copies = copies_[expert];
  const auto copy = std::ranges::find(copies, host, &Copy::host);
  const double work = copy->work;
  assign(expert, *copy, 0);
  count_spares(expert, -1);
  copies.erase(copy);
  count_spares(expert, 1);
  if (!copies.empty()) assign(expert, copies.back(), copies.back().work + work);
  std::erase(layer.held[host], expert);
  layer.tallies[host].bytes -= bytes(expert);
  totals_[host].bytes -= bytes(expert);
}

void Holdings::move(int expert, int from, int to) {
  add(expert, to);
  remove(expert, from);
}

void Holdings::assign(int expert, Copy& copy, double work) {
  layers_[layer_of(expert)].tallies[copy.host].work += work - copy.work;
  totals_[copy.host].work += work - copy.work;
  copy.work = work;
}

void Holdings::count_spares(int expert, int sign) {
  if (copies(expert) <= floor_) return;
  for (const Copy& copy : copies_[expert]) spare_bytes_[copy.host] += sign * bytes(expert);
}

// Pours the expert's work over its hosts like water. Returns the largest change.
double Holdings::level_out(int expert) {
  const std::vector<Tally>& tallies = layers_[layer_of(expert)].tallies;
  const auto other_work = [&](const Copy& copy) { return tallies[copy.host].work - copy.work; };
  // Each round leaves out the hosts that stand above the last level, which lowers it.
  double level = std::numeric_limits<double>::infinity();
  for (;;) {
    double poured = work(expert);
    double speed = 0;
    for (const Copy& copy : copies_[expert]) {
      if (other_work(copy) > level * hosts_[copy.host].speed) continue;
      poured += other_work(copy);
      speed += hosts_[copy.host].speed;
    }
    if (speed == 0 || poured / speed >= level) break;
    level = poured / speed;
  }
  double change = 0;
  for (Copy& copy : copies_[expert]) {
    const double work = std::max(0.0, level * hosts_[copy.host].speed - other_work(copy));
    change = std::max(change, std::abs(work - copy.work));
    assign(expert, copy, work);
  }
  return change;
}

void Holdings::spread(int layer) {
  for (int sweep = 0; sweep < kMaxSweeps; ++sweep) {
    double change = 0;
    for (const int expert : layers_[layer].replicated) change = std::max(change, level_out(expert));
    if (change <= kSettled * layers_[layer].work / hosts()) return;
  }
}

void Holdings::spread_all() {
  for (int layer = 0; layer < std::ssize(layers_); ++layer) spread(layer);
}

Placement Holdings::placement() const {
  Placement placement(hosts());
  for (int expert = 0; expert < experts(); ++expert) {
    for (const Copy& copy : copies_[expert]) placement[copy.host].push_back(expert);
  }
  return placement;
}

}  // namespace cleave::placement
