#pragma once

#include <ucp/api/ucp_def.h>

#include <memory>
#include <string>

#include "comm/socket.h"

// UCX, set up for one kind of transport at a time, so that we choose between them and not it.
namespace cleave::comm {

using UcxContext = std::unique_ptr<ucp_context, void (*)(ucp_context_h)>;

UcxContext shared_memory_context();

// TCP on the interface that has `host`, and any RDMA devices.
UcxContext network_context(const SocketAddress& host);

// The address under which UCX knows `host`: it passes over IPv6's loopback, so IPv4's stands in.
SocketAddress ucx_host(const std::string& host);

// While it lives, what UCX says on this thread is logged only for debugging.
class QuietUcx {
 public:
  QuietUcx();
  QuietUcx(const QuietUcx&) = delete;
  QuietUcx& operator=(const QuietUcx&) = delete;
  ~QuietUcx();

 private:
  bool was_quiet_;
};

}  // namespace cleave::comm
