#pragma once

#include <atomic>
#include <optional>

#include "comm/socket.h"
#include "comm/ucx/libc_hooks.h"

namespace cleave::comm {

// Watches over the sockets of one UCX worker. UCX's TCP transport obeys whoever connects, even in writing to
// memory, so only the peer's host is let in, and only until the link is up.
class TcpGuard {
 public:
  TcpGuard(const SocketAddress& host, const SocketAddress& peer) : host_(host), peer_(peer) {}

  // Hold it while UCX makes the worker or an endpoint.
  SocketHook hook();
  bool has_listener() const { return static_cast<bool>(listener_); }

  void refuse_everyone();

  // UCX says goodbye with a blocking send, which a frozen peer's full socket would hold up for ever.
  void cut_connections() const;

 private:
  bool guard(int listener);

  SocketAddress host_;
  SocketAddress peer_;
  Descriptor listener_;
  SocketAddress dialled_;
  std::atomic<bool> admitting_ = true;
  std::optional<AcceptHook> accept_hook_;
};

}  // namespace cleave::comm
