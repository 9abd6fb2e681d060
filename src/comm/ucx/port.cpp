#include "comm/ucx/port.h"

#include <array>
#include <cstdio>

#include "base/error.h"
#include "comm/crypto.h"
#include "comm/ucx/context.h"

namespace cleave::comm {
namespace {

void check(ucs_status_t status, std::string_view what) {
  if (status != UCS_OK) fail("{}: {}", what, ucs_status_string(status));
}

constexpr std::string_view kLost = "the connection to the peer was lost";

Transfer started(ucs_status_ptr_t request) {
  if (UCS_PTR_IS_ERR(request)) check(UCS_PTR_STATUS(request), kLost);
  return Transfer(request);
}

}  // namespace

Port::Port(ucp_context_h context, std::unique_ptr<TcpGuard> guard) : guard_(std::move(guard)) {
  constexpr std::string_view kCannot = "UCX cannot open a link";
  const ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_h worker = nullptr;
  {
    const SocketHook hook = guard_ ? guard_->hook() : SocketHook(nullptr);
    check(ucp_worker_create(context, &params, &worker), kCannot);
  }
  worker_.reset(worker);
  if (guard_ && !guard_->has_listener()) fail("{}: it has no TCP listener that can be guarded", kCannot);
  check(ucp_worker_get_efd(worker, &activity_), kCannot);

  ucp_address_t* address = nullptr;
  size_t size = 0;
  check(ucp_worker_get_address(worker, &address, &size), kCannot);
  address_ = to_hex({reinterpret_cast<const char*>(address), size});
  ucp_worker_release_address(worker, address);
  if (!guard_) address_ += "@" + lifeline_.emplace().name();
}

// Closing the endpoint first would need the worker to run, and so to touch the buffers.
Port::~Port() {
  const QuietUcx quiet;  // about the transfers that this cuts short
  lifeline_.reset();
  if (guard_) guard_->cut_connections();
  worker_.reset();
}

void Port::connect(const std::string& peer_address) {
  const size_t at = peer_address.find('@');
  if (!guard_) {
    peer_lifeline_ = Lifeline::follow(peer_address.substr(at + 1));
    if (!peer_lifeline_) fail("the peer has gone");
  }
  const std::string address = from_hex(peer_address.substr(0, at));
  const ucp_ep_params_t params{
      .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                    UCP_EP_PARAM_FIELD_ERR_HANDLER,
      .address = reinterpret_cast<const ucp_address_t*>(address.data()),
      .err_mode = UCP_ERR_HANDLING_MODE_PEER,
      .err_handler = {
          [](void* port, ucp_ep_h, ucs_status_t status) { static_cast<Port*>(port)->loss_ = status; }, this}};
  const SocketHook hook = guard_ ? guard_->hook() : SocketHook(nullptr);
  check(ucp_ep_create(worker_.get(), &params, &endpoint_), "cannot reach the peer");
}

void Port::stop_listening() const {
  if (guard_) guard_->refuse_everyone();
}

std::string Port::transport() const {
  if (!guard_) return "shared memory";
  // This version of UCX tells an endpoint's transports only in print.
  std::array<char, 4096> text{};
  if (FILE* stream = fmemopen(text.data(), text.size() - 1, "w")) {
    ucp_ep_print_info(endpoint_, stream);
    std::fclose(stream);
  }
  for (const char* lane : {":rc_", ":dc_", ":ud_"}) {
    if (std::string_view(text.data()).find(lane) != std::string_view::npos) return "rdma";
  }
  return "tcp";
}

Transfer Port::send(ucp_tag_t tag, std::span<const std::byte> message) {
  const ucp_request_param_t params{.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                   .memory_type = UCS_MEMORY_TYPE_HOST};
  return started(ucp_tag_send_nbx(endpoint_, message.data(), message.size(), tag, &params));
}

Transfer Port::receive(ucp_tag_t tag, std::span<std::byte> buffer) {
  const ucp_request_param_t params{
      .op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
      .memory_type = UCS_MEMORY_TYPE_HOST};
  return started(ucp_tag_recv_nbx(worker_.get(), buffer.data(), buffer.size(), tag, ~ucp_tag_t{0}, &params));
}

bool Port::sent(Transfer& transfer) {
  if (!transfer) return true;
  const ucs_status_t status = ucp_request_check_status(transfer.get());
  if (status == UCS_INPROGRESS) return false;
  transfer.reset();
  check(status, kLost);
  return true;
}

std::optional<size_t> Port::received(Transfer& transfer) {
  if (!transfer) return std::nullopt;
  ucp_tag_recv_info_t info{};
  const ucs_status_t status = ucp_tag_recv_request_test(transfer.get(), &info);
  if (status == UCS_INPROGRESS) return std::nullopt;
  transfer.reset();
  if (status == UCS_ERR_MESSAGE_TRUNCATED) fail("the peer sent a message that is longer than its buffer");
  check(status, kLost);
  return info.length;
}

bool Port::progress() { return ucp_worker_progress(worker_.get()) != 0; }

void Port::throw_if_lost() const {
  // UCX gives this one status for every way in which a socket can end.
  if (loss_ == UCS_ERR_ENDPOINT_TIMEOUT) throw Error(std::string(kLost));
  check(loss_, kLost);
}

bool Port::arm() { return ucp_worker_arm(worker_.get()) == UCS_OK; }

}  // namespace cleave::comm
