#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>

#include "base/elastic_memory.h"
#include "blocks/experts.h"
#include "cluster/member/expert_frame.h"
#include "cluster/member/membership.h"

namespace cleave {

static_assert(kMaxLanes <= kLinkSlots);

// A worker on the other side of the split, and the buffers for each lane to it. They outlast the link for
// whoever still holds the peer.
class Peer {
 public:
  Peer(LinkId id, std::unique_ptr<Link> link, const FrameFormat& format);

  // Null unless the link is up.
  Link* link() const { return up_ ? link_.get() : nullptr; }

  std::span<std::byte> request(int lane) const {
    return {memory_.data() + lane * lane_bytes_, request_bytes_};
  }
  std::span<std::byte> reply(int lane) const {
    return {request(lane).data() + request_bytes_, lane_bytes_ - request_bytes_};
  }

 private:
  friend class Peers;

  LinkId id_;
  size_t request_bytes_;
  size_t lane_bytes_;
  ElasticMemory memory_;
  std::unique_ptr<Link> link_;
  bool up_ = false;
};

// A worker's links, which it opens and closes as the server says.
class Peers {
 public:
  Peers(Membership& membership, const FrameFormat& format) : membership_(membership), format_(format) {}
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  ~Peers();

  const std::map<WorkerId, std::shared_ptr<Peer>>& all() const { return peers_; }

  // Takes the server's messages and acts on those about links, tells it of links that came up or broke, and
  // returns the other messages.
  std::vector<ToWorker> attend();

  // Closes the link, and tells the server why.
  void give_up(Peer& peer, const std::string& reason);

 private:
  void open(const OpenLink& order);
  Peer* find(LinkId link) const;
  void close(Peer& peer);

  Membership& membership_;
  const FrameFormat& format_;
  std::map<WorkerId, std::shared_ptr<Peer>> peers_;
};

}  // namespace cleave
