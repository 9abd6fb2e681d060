#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

// The control plane: whole frames between the server and a worker, under TLS with a shared secret.
namespace cleave {

inline constexpr size_t kMaxFrameBytes = size_t{256} << 20;
inline constexpr size_t kMinSecretBytes = 16;

// Both are called on the channel's own thread. `closed` is called at most once, and last.
struct ChannelHandlers {
  std::function<void(std::string frame)> frame;  // an exception closes the channel, with its message
  std::function<void(const std::string& reason)> closed;
};

// Both ends have proved that they hold the secret.
class Channel {
 public:
  // Gives queued frames one chance to leave, without waiting for the peer. No handler runs once it has
  // returned, so it must not be called from one.
  virtual ~Channel() = default;

  virtual void start(ChannelHandlers handlers) = 0;

  // From any thread, and never blocks. Frames to a closed channel are dropped.
  virtual void send(std::string frame) = 0;

  // IP addresses; empty on a socket pair.
  virtual const std::string& local_host() const = 0;
  virtual const std::string& peer_host() const = 0;
};

// Takes in workers. Strangers, slow or many, cannot keep a member out for long.
class Gate {
 public:
  virtual ~Gate() = default;

  // Listens on "HOST:PORT", and returns the address that it got, since the port may be 0.
  virtual std::string listen(const std::string& address) = 0;

  // Takes over one end of a socket pair, whose other end goes to connect_channel("fd:N").
  virtual void adopt(int socket) = 0;
};

// `admitted` is called on a thread of the gate, for each peer that holds the secret.
std::unique_ptr<Gate> make_gate(const std::string& secret,
                                std::function<void(std::unique_ptr<Channel>)> admitted);

// `address` is "HOST:PORT" or "fd:N". Throws Unavailable if nobody answers, and Error for another secret.
std::unique_ptr<Channel> connect_channel(const std::string& address, const std::string& secret);

// Unpredictable bytes, for secrets and keys.
std::string random_bytes(size_t count);

}  // namespace cleave
