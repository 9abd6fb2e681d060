#pragma once

#include <ucp/api/ucp.h>

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "comm/ucx/neighbour.h"
#include "comm/ucx/tcp_guard.h"

namespace cleave::comm {

struct FreeRequest {
  void operator()(void* request) const { ucp_request_free(request); }
};

// A send or receive under way. It must not outlive its port.
using Transfer = std::unique_ptr<void, FreeRequest>;

// A UCX worker with one endpoint, over shared memory or over the network. Whatever fails throws Error.
class Port {
 public:
  // Over shared memory if there is no guard.
  Port(ucp_context_h context, std::unique_ptr<TcpGuard> guard);
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port();

  const std::string& address() const { return address_; }  // printable, without spaces
  void connect(const std::string& peer_address);
  void stop_listening() const;
  std::string transport() const;

  Transfer send(ucp_tag_t tag, std::span<const std::byte> message);  // empty if it has left already
  Transfer receive(ucp_tag_t tag, std::span<std::byte> buffer);

  // Each empties a transfer that has ended. received() then gives the size of the message.
  static bool sent(Transfer& transfer);
  static std::optional<size_t> received(Transfer& transfer);

  // Whether any data moved.
  bool progress();
  void throw_if_lost() const;

  // Makes activity() report the next event. It fails while there is work left, and for as long as a
  // shared-memory queue is full or half written, whose end no event announces.
  bool arm();
  pollfd activity() const { return {activity_, POLLIN, 0}; }
  pollfd hang_up() const { return {peer_lifeline_.get(), 0, 0}; }

 private:
  std::unique_ptr<TcpGuard> guard_;
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_{nullptr, ucp_worker_destroy};
  ucp_ep_h endpoint_ = nullptr;
  ucs_status_t loss_ = UCS_OK;
  int activity_ = -1;
  std::optional<Lifeline> lifeline_;
  Descriptor peer_lifeline_;
  std::string address_;
};

}  // namespace cleave::comm
