#include "comm/socket.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <vector>

#include "base/error.h"

namespace cleave::comm {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

// Returns getaddrinfo's status.
int look_up(const std::string& host, const char* port, int flags, std::vector<SocketAddress>& found) {
  const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  const int status = getaddrinfo(host.c_str(), port, &hints, &list);
  if (status != 0) return status;
  for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
    found.emplace_back(entry->ai_addr);
  }
  freeaddrinfo(list);
  return 0;
}

std::vector<SocketAddress> resolve(const std::string& address) {
  const size_t colon = address.rfind(':');
  std::string host = address.substr(0, colon);
  const std::string port = colon == std::string::npos ? "" : address.substr(colon + 1);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);

  uint16_t number = 0;
  const auto [end, error] = std::from_chars(port.data(), port.data() + port.size(), number);
  const bool ambiguous = !bracketed && host.find(':') != std::string::npos;
  if (host.empty() || ambiguous || error != std::errc{} || end != port.data() + port.size()) {
    fail("'{}' is not HOST:PORT, with a port up to 65535 and any IPv6 address in brackets", address);
  }
  std::vector<SocketAddress> found;
  if (const int status = look_up(host, port.c_str(), 0, found)) {
    throw Unavailable(fmt::format("cannot find the host '{}': {}", host, gai_strerror(status)));
  }
  return found;
}

void switch_on(const Descriptor& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.get(), level, option, &on, sizeof on);
}

// Sets errno if it fails.
bool connect_within(int socket, const SocketAddress& target, Clock::duration patience) {
  if (connect(socket, target.get(), target.size()) == 0) return true;
  if (errno != EINPROGRESS) return false;
  pollfd watched{socket, POLLOUT, 0};
  int error = ETIMEDOUT;
  socklen_t size = sizeof error;
  if (poll_until({&watched, 1}, Clock::now() + patience)) {
    getsockopt(socket, SOL_SOCKET, SO_ERROR, &error, &size);
  }
  errno = error;
  return error == 0;
}

SocketAddress end_of(int socket, int (*query)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  return query(socket, address, &size) == 0 ? SocketAddress(address) : SocketAddress();
}

std::string numeric_name(const SocketAddress& address, bool port) {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address.get(), address.size(), port ? nullptr : text.data(), port ? 0 : text.size(),
              port ? text.data() : nullptr, port ? text.size() : 0, NI_NUMERICHOST | NI_NUMERICSERV);
  return text.data();
}

}  // namespace

SocketAddress::SocketAddress(const sockaddr* address) {
  if (address->sa_family != AF_INET && address->sa_family != AF_INET6) return;
  storage_.ss_family = address->sa_family;
  std::memcpy(&storage_, address, size());

  const auto six = reinterpret_cast<const sockaddr_in6&>(storage_);
  if (family() == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&six.sin6_addr)) {
    const sockaddr_in four{AF_INET, six.sin6_port, {six.sin6_addr.s6_addr32[3]}};
    storage_ = {};
    std::memcpy(&storage_, &four, sizeof four);
  }
}

SocketAddress SocketAddress::from_ip(const std::string& host) {
  std::vector<SocketAddress> found;
  if (look_up(host, "0", AI_NUMERICHOST, found) != 0) fail("'{}' is not an IP address", host);
  return found.front();
}

SocketAddress SocketAddress::local_end(int socket) { return end_of(socket, getsockname); }

SocketAddress SocketAddress::far_end(int socket) { return end_of(socket, getpeername); }

bool SocketAddress::operator==(const SocketAddress& other) const {
  return std::memcmp(get(), other.get(), size()) == 0;
}

socklen_t SocketAddress::size() const {
  return family() == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
}

std::span<const uint8_t> SocketAddress::ip() const {
  const auto* bytes = reinterpret_cast<const uint8_t*>(&storage_);
  if (family() == AF_INET6) return {bytes + offsetof(sockaddr_in6, sin6_addr), sizeof(in6_addr)};
  return {bytes + offsetof(sockaddr_in, sin_addr), sizeof(in_addr)};
}

std::string SocketAddress::host() const { return *this ? numeric_name(*this, false) : ""; }

std::string SocketAddress::host_and_port() const {
  return (family() == AF_INET6 ? "[" + host() + "]" : host()) + ":" + numeric_name(*this, true);
}

Descriptor listen_on(const std::string& address) {
  std::string reason;
  for (const SocketAddress& candidate : resolve(address)) {
    Descriptor listener(socket(candidate.family(), SOCK_STREAM | kSocketFlags, 0));
    if (listener) {
      switch_on(listener, SOL_SOCKET, SO_REUSEADDR);
      if (bind(listener.get(), candidate.get(), candidate.size()) == 0 &&
          listen(listener.get(), SOMAXCONN) == 0) {
        return listener;
      }
    }
    // Taking the name's next address would leave two servers behind one name.
    if (errno == EADDRINUSE) fail("cannot listen on {}: another program is using that port", address);
    reason = errno == EADDRNOTAVAIL ? "that is not an address of this machine" : system_reason();
  }
  fail("cannot listen on {}: {}", address, reason);
}

Descriptor connect_to(const std::string& address, Clock::duration patience) {
  std::string reason;
  for (const SocketAddress& candidate : resolve(address)) {
    Descriptor connection(socket(candidate.family(), SOCK_STREAM | kSocketFlags, 0));
    if (connection && connect_within(connection.get(), candidate, patience)) {
      switch_on(connection, IPPROTO_TCP, TCP_NODELAY);
      return connection;
    }
    reason = system_reason();
  }
  throw Unavailable(fmt::format("cannot reach {}: {}", address, reason));
}

Descriptor accept_from(int listener) {
  Descriptor connection(accept4(listener, nullptr, nullptr, kSocketFlags));
  if (connection) switch_on(connection, IPPROTO_TCP, TCP_NODELAY);
  return connection;
}

Descriptor adopt_socket(int socket) {
  int type = 0;
  socklen_t size = sizeof type;
  if (getsockopt(socket, SOL_SOCKET, SO_TYPE, &type, &size) != 0 || type != SOCK_STREAM) {
    fail("descriptor {} is not an open stream socket", socket);
  }
  fcntl(socket, F_SETFD, FD_CLOEXEC);
  fcntl(socket, F_SETFL, fcntl(socket, F_GETFL) | O_NONBLOCK);
  return Descriptor(socket);
}

}  // namespace cleave::comm
