#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <span>
#include <string>

#include "comm/descriptor.h"

// Every socket made here is non-blocking and closed on exec.
namespace cleave::comm {

class SocketAddress {
 public:
  SocketAddress() = default;

  // An IPv4 address that a dual-stack socket shows as IPv6 becomes IPv4 again.
  explicit SocketAddress(const sockaddr* address);

  static SocketAddress from_ip(const std::string& host);
  static SocketAddress local_end(int socket);
  static SocketAddress far_end(int socket);

  // False for a socket pair, and for what is no socket.
  explicit operator bool() const { return family() != AF_UNSPEC; }
  bool operator==(const SocketAddress& other) const;

  int family() const { return storage_.ss_family; }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t size() const;

  std::span<const uint8_t> ip() const;  // in network order
  std::string host() const;
  std::string host_and_port() const;

 private:
  sockaddr_storage storage_{};
};

// Both take "HOST:PORT", with an IPv6 address in brackets.
Descriptor listen_on(const std::string& address);
Descriptor connect_to(const std::string& address, Clock::duration patience);

// Empty, with errno set, if there is no connection to take.
Descriptor accept_from(int listener);

// Takes over a connected socket that was made elsewhere.
Descriptor adopt_socket(int socket);

}  // namespace cleave::comm
