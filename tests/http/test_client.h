#pragma once

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <string>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace cleave::http {

// A blocking connection to a test's own server. Reading throws if what it waits for never comes.
class TestClient {
 public:
  explicit TestClient(int port, std::string_view first = "") : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
    const timeval patience{.tv_sec = 300};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
    const int window = 1 << 16;  // fixed, so that a client that stops reading soon blocks the server
    setsockopt(socket_, SOL_SOCKET, SO_RCVBUF, &window, sizeof(window));
    const sockaddr_in address{.sin_family = AF_INET,
                              .sin_port = htons(static_cast<uint16_t>(port)),
                              .sin_addr = {htonl(INADDR_LOOPBACK)}};
    if (connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
      close();
      fail("cannot connect");
    }
    send(first);
  }

  TestClient(const TestClient&) = delete;
  TestClient& operator=(const TestClient&) = delete;
  ~TestClient() { close(); }

  void send(std::string_view bytes) const {
    if (::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL) != std::ssize(bytes)) fail("cannot send");
  }

  void finish_sending() const { shutdown(socket_, SHUT_WR); }

  void close() {
    if (socket_ >= 0) ::close(std::exchange(socket_, -1));
  }

  std::string read_through(std::string_view marker) {
    size_t searched = 0;
    while (received_.find(marker, searched) == std::string::npos) {
      searched = received_.size() - std::min(received_.size(), marker.size());
      if (!receive()) fail("the server closed before '{}', after: {}", marker, received_.substr(0, 500));
    }
    std::string text = received_.substr(0, received_.find(marker, searched) + marker.size());
    received_.erase(0, text.size());
    return text;
  }

  // Of the next response, whose head is then read.
  int read_status() {
    read_through("HTTP/1.1 ");
    return std::stoi(read_through("\r\n\r\n"));
  }

  std::string read_to_end() {
    while (receive()) {
    }
    return std::exchange(received_, "");
  }

 private:
  bool receive() {
    std::array<char, 65536> buffer{};
    const ssize_t size = recv(socket_, buffer.data(), buffer.size(), 0);
    if (size < 0) fail("cannot receive, after: {}", received_.substr(0, 500));
    received_.append(buffer.data(), size);
    return size > 0;
  }

  int socket_;
  std::string received_;
};

}  // namespace cleave::http
