#include "cluster/member/peers.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace cleave {

Peer::Peer(LinkId id, std::unique_ptr<Link> link, const FrameFormat& format)
    : id_(id),
      request_bytes_(format.request_capacity()),
      lane_bytes_(request_bytes_ + round_up<size_t>(format.reply_capacity(), 64)),
      memory_(kMaxLanes * lane_bytes_, PageSize::small),
      link_(std::move(link)) {}

Peers::~Peers() {
  for (const auto& [worker, peer] : peers_) close(*peer);
}

Peer* Peers::find(LinkId link) const {
  const auto found =
      std::ranges::find_if(peers_, [&](const auto& entry) { return entry.second->id_ == link; });
  return found == peers_.end() || !found->second->link_ ? nullptr : found->second.get();
}

// The entry itself goes in attend(), so callers can close links while they walk all().
void Peers::close(Peer& peer) {
  peer.up_ = false;
  peer.link_.reset();
}

void Peers::give_up(Peer& peer, const std::string& reason) {
  if (peer.link_) membership_.send(LinkLost{peer.id_, reason});
  close(peer);
}

void Peers::open(const OpenLink& order) {
  LinkKey key{};
  if (order.key.size() != key.size()) fail("a link's key has {} bytes", order.key.size());
  std::ranges::copy(order.key, key.begin());
  const auto peer =
      std::make_shared<Peer>(order.link, membership_.fabric().open(key, order.peer_host), format_);
  if (const auto replaced = std::exchange(peers_[order.peer], peer)) close(*replaced);
  membership_.send(LinkOpened{order.link, peer->link_->address()});
}

std::vector<ToWorker> Peers::attend() {
  std::vector<ToWorker> others;
  for (ToWorker& message : membership_.take()) {
    if (const auto* opening = std::get_if<OpenLink>(&message)) {
      open(*opening);
    } else if (const auto* connecting = std::get_if<ConnectLink>(&message)) {
      if (Peer* peer = find(connecting->link)) peer->link_->connect(connecting->address);
    } else if (const auto* closing = std::get_if<CloseLink>(&message)) {
      if (Peer* peer = find(closing->link)) close(*peer);
    } else {
      others.push_back(std::move(message));
    }
  }
  for (const auto& [worker, peer] : peers_) {
    if (!peer->link_) continue;
    const LinkState state = peer->link_->state();
    if (state == LinkState::broken) give_up(*peer, peer->link_->failure());
    if (state == LinkState::up && !std::exchange(peer->up_, true)) {
      membership_.send(LinkUp{peer->id_, peer->link_->transport()});
    }
  }
  std::erase_if(peers_, [](const auto& entry) { return !entry.second->link_; });
  return others;
}

}  // namespace cleave
