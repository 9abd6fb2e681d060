#pragma once

#include <memory>

#include "comm/channel.h"
#include "comm/tls.h"

namespace cleave::comm {

// A peer that lets more than this pile up has its channel closed.
inline constexpr size_t kMaxQueuedBytes = 2 * kMaxFrameBytes;

// The session has finished its handshake. A frame is its length, in four bytes, low first, then its bytes.
std::unique_ptr<Channel> make_channel(TlsSession session);

}  // namespace cleave::comm
