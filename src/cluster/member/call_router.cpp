#include "cluster/member/call_router.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "base/error.h"

namespace cleave {
namespace {

// A second replica has to read the expert too, which fewer calls than this would not repay.
constexpr int kWorthSplitting = 8;

constexpr double kRecentDecay = 0.999;

}  // namespace

void CallRouter::set_routes(const Routes& routes) {
  workers_.clear();
  speeds_.clear();
  for (std::vector<int>& holders : holders_) holders.clear();
  for (const Route& route : routes.routes) {
    parts_.check(route.experts);
    if (!(route.speed > 0) || std::isinf(route.speed)) fail("a route has the speed {}", route.speed);
    for (const ExpertId expert : route.experts) holders_[expert].push_back(static_cast<int>(workers_.size()));
    workers_.push_back(route.worker);
    speeds_.push_back(route.speed);
  }
  recent_time_.assign(workers_.size(), 0);
}

// The idlest holder takes calls until it has its fair part of the batch, then the next one does.
void CallRouter::share_out(ExpertId expert, int calls, double fair_time, const std::vector<bool>& reachable,
                           std::vector<Share>& shares) {
  while (calls > 0) {
    int idlest = -1;
    for (const int host : holders_[expert]) {
      if (reachable[host] && (idlest < 0 || std::tie(time_[host], recent_time_[host]) <
                                                std::tie(time_[idlest], recent_time_[idlest]))) {
        idlest = host;
      }
    }
    if (idlest < 0) return;
    const int room =
        std::max(kWorthSplitting, static_cast<int>(std::ceil((fair_time - time_[idlest]) * speeds_[idlest])));
    const int taken = calls - room < kWorthSplitting ? calls : room;
    shares.push_back({idlest, taken});
    time_[idlest] += taken / speeds_[idlest];
    calls -= taken;
  }
}

bool CallRouter::route(int layer, std::span<const ExpertCall> calls, const std::vector<bool>& reachable,
                       std::vector<int>& hosts) {
  const ExpertId first = parts_.first_expert(layer);
  counts_.assign(parts_.experts_in(layer), 0);
  order_.clear();
  for (const ExpertCall& call : calls) {
    if (counts_[call.expert]++ == 0) order_.push_back(call.expert);
  }
  // Experts with no choice go first, so that the others can fill in around them.
  std::ranges::sort(order_, {}, [&](int expert) {
    return std::tuple(holders_[first + expert].size(), -counts_[expert], expert);
  });
  double total_speed = 0;
  for (size_t host = 0; host < workers_.size(); ++host) total_speed += reachable[host] ? speeds_[host] : 0;

  time_.assign(workers_.size(), 0);
  shares_.resize(std::max(shares_.size(), counts_.size()));
  for (const int expert : order_) {
    shares_[expert].clear();
    share_out(first + expert, counts_[expert], static_cast<double>(calls.size()) / total_speed, reachable,
              shares_[expert]);
    if (shares_[expert].empty()) return false;
  }
  for (size_t host = 0; host < workers_.size(); ++host)
    recent_time_[host] = recent_time_[host] * kRecentDecay + time_[host];

  hosts.clear();
  for (const ExpertCall& call : calls) {
    std::vector<Share>& shares = shares_[call.expert];
    hosts.push_back(shares.back().host);
    if (--shares.back().calls == 0) shares.pop_back();
  }
  return true;
}

}  // namespace cleave
