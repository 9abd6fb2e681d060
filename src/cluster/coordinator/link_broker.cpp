#include "cluster/coordinator/link_broker.h"

#include <fmt/core.h>

#include <algorithm>
#include <tuple>

#include "comm/channel.h"
#include "comm/fabric.h"

namespace cleave {
namespace {

// In worker timeouts. A new link holds up no request, so it can wait for workers that are busy.
constexpr double kFirstPatience = 2;
constexpr double kRepairPatience = 0.6;
constexpr double kCalm = 3;

// A link that keeps coming up only to fail is as bad as one that does not come up.
constexpr int kMostLosses = 3;

}  // namespace

void LinkBroker::add(WorkerId worker, Role role, const std::string& host, Seconds now) {
  ends_[worker] = {role, host};
  for (const auto& [other, end] : ends_) {
    if (end.role == role) continue;
    pairs_.push_back({.older = other, .newer = worker, .deadline = now + kFirstPatience * timeout_});
    open(pairs_.back());
  }
  prove();
}

void LinkBroker::remove(WorkerId worker) {
  ends_.erase(worker);
  for (const Pair& pair : pairs_) {
    if (pair.has(worker)) send_(pair.other(worker), CloseLink{pair.link});
  }
  std::erase_if(pairs_, [&](const Pair& pair) { return pair.has(worker); });
  prove();
}

void LinkBroker::open(Pair& pair) {
  pair.link = ++last_link_;
  const std::string key = random_bytes(std::tuple_size_v<LinkKey>);
  for (const WorkerId worker : {pair.older, pair.newer}) {
    send_(worker, OpenLink{pair.link, pair.other(worker), ends_.at(pair.other(worker)).host, key});
  }
}

LinkBroker::Pair* LinkBroker::find(WorkerId from, LinkId link) {
  const auto found = std::ranges::find(pairs_, link, &Pair::link);
  return link != 0 && found != pairs_.end() && found->has(from) ? &*found : nullptr;
}

void LinkBroker::opened(WorkerId from, const LinkOpened& news) {
  Pair* pair = find(from, news.link);
  if (pair == nullptr || !pair->addresses.emplace(from, news.address).second || pair->addresses.size() < 2)
    return;
  for (const auto& [worker, address] : pair->addresses)
    send_(pair->other(worker), ConnectLink{news.link, address});
}

void LinkBroker::up(WorkerId from, const LinkUp& news) {
  if (Pair* pair = find(from, news.link)) pair->transports[from] = news.transport;
  prove();
}

void LinkBroker::lost(WorkerId from, const LinkLost& news, Seconds now) {
  Pair* pair = find(from, news.link);
  if (pair == nullptr) return;
  if (pair->is_up()) {
    pair->losses = now - pair->last_loss < kCalm * timeout_ ? pair->losses + 1 : 1;
    pair->last_loss = now;
    pair->deadline = now + kRepairPatience * timeout_;
  }
  send_(pair->other(from), CloseLink{news.link});
  pair->link = 0;
  pair->addresses.clear();
  pair->transports.clear();
  pair->failure = news.reason;
}

void LinkBroker::prove() {
  for (auto& entry : ends_) {
    const WorkerId worker = entry.first;
    entry.second.proven = entry.second.proven || std::ranges::none_of(pairs_, [&](const Pair& pair) {
                            return pair.has(worker) && !pair.is_up() && ends_.at(pair.other(worker)).proven;
                          });
  }
}

// The end with the worse record. Between equals the newer goes, and may join again.
WorkerId LinkBroker::blame(const Pair& pair) const {
  const auto standing = [&](WorkerId worker) {
    const std::vector<LinkView> links = links_of(worker);
    const auto working =
        std::ranges::count_if(links, [](const LinkView& link) { return !link.transport.empty(); });
    return std::pair(static_cast<double>(working) / static_cast<double>(links.size()), is_proven(worker));
  };
  return standing(pair.older) < standing(pair.newer) ? pair.older : pair.newer;
}

std::optional<LinkBroker::Verdict> LinkBroker::review(Seconds now) {
  for (Pair& pair : pairs_) {
    if (pair.is_up()) continue;
    if (now >= pair.deadline || pair.losses >= kMostLosses) {
      const WorkerId worker = blame(pair);
      return Verdict{worker,
                     fmt::format("its link to worker {} fails: {}", pair.other(worker), pair.failure)};
    }
    if (pair.link == 0) open(pair);
  }
  return std::nullopt;
}

std::vector<LinkView> LinkBroker::links_of(WorkerId worker) const {
  std::vector<LinkView> links;
  for (const Pair& pair : pairs_) {
    if (pair.has(worker))
      links.push_back({pair.other(worker), pair.is_up() ? pair.transports.at(worker) : ""});
  }
  return links;
}

}  // namespace cleave
