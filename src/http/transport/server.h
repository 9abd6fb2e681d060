#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "http/message.h"
#include "http/transport/limits.h"

namespace cleave::http {

// An HTTP/1 server on threads of its own, from construction on. What its service and producers use
// must outlive it.
class Server {
 public:
  // Port 0 picks a free one. Throws Error if it cannot listen.
  Server(const std::string& host, int port, Service service, const TransportLimits& limits = {});
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  int port() const;

  // Stops listening, and returns once the requests under way have ended. Those still running after
  // `grace` end with an error.
  void shut_down(std::chrono::milliseconds grace);

 private:
  class Loop;

  std::unique_ptr<Loop> loop_;
};

// Whether a server on `host` can be reached only from this machine.
bool is_loopback(const std::string& host);

}  // namespace cleave::http
