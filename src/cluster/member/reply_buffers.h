#pragma once

#include <algorithm>
#include <deque>
#include <memory>

#include "base/elastic_memory.h"
#include "cluster/member/peers.h"

namespace cleave {

// An expert worker's replies are its largest frames but leave quickly, so all its peers share a few buffers.
// They must outlive the links.
class ReplyBuffers {
 public:
  explicit ReplyBuffers(size_t capacity) : capacity_(capacity) {}

  // The caller sends from it before it asks for another.
  std::byte* take(const std::shared_ptr<Peer>& peer, int lane) {
    for (Buffer& buffer : buffers_) {
      const Link* link = buffer.peer ? buffer.peer->link() : nullptr;
      if (link == nullptr || !link->sending(buffer.lane)) buffer.peer.reset();
    }
    const auto free = std::ranges::find_if(buffers_, [](const Buffer& buffer) { return !buffer.peer; });
    Buffer& buffer = free != buffers_.end() ? *free : buffers_.emplace_back(capacity_);
    buffer.peer = peer;
    buffer.lane = lane;
    return buffer.memory.data();
  }

 private:
  struct Buffer {
    explicit Buffer(size_t capacity) : memory(capacity, PageSize::small) {}

    ElasticMemory memory;
    std::shared_ptr<Peer> peer;  // that it is being sent to
    int lane = 0;
  };

  size_t capacity_;
  std::deque<Buffer> buffers_;
};

}  // namespace cleave
