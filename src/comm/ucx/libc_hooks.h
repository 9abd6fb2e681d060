#pragma once

#include <sys/types.h>

#include <functional>

#include "comm/socket.h"

// UCX has no settings for three things that we need: a say in who may connect, a chosen source address, and
// shared memory without a name. So this program defines listen, connect, accept, shm_open and shm_unlink,
// which the loader prefers to libc's. For all other callers they only pass the call on.
namespace cleave::comm {

// While it lives, this thread's listen() and connect() show it their socket first, and fail if it says no.
class SocketHook {
 public:
  using Handler = std::function<bool(int socket, const SocketAddress& target)>;  // no target for listen()

  explicit SocketHook(Handler handler);
  SocketHook(const SocketHook&) = delete;
  SocketHook& operator=(const SocketHook&) = delete;
  ~SocketHook();

 private:
  Handler handler_;
};

// While it lives, any thread's accept() on `listener` shows it each connection, and closes those it refuses.
class AcceptHook {
 public:
  using Handler = std::function<bool(int socket)>;

  AcceptHook(int listener, Handler handler);
  AcceptHook(const AcceptHook&) = delete;
  AcceptHook& operator=(const AcceptHook&) = delete;
  ~AcceptHook();

 private:
  ino_t listener_;
};

}  // namespace cleave::comm
