#include "comm/tls_channel.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <cstring>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "base/log.h"
#include "comm/socket.h"

namespace cleave::comm {
namespace {

using FrameLength = uint32_t;
constexpr size_t kRecordBytes = 16384;  // the most that TLS carries at once
// Writing pauses after this much even if the peer keeps up, so that the mutex is never held for long.
constexpr size_t kWriteAllowance = 16 * kRecordBytes;

std::string too_long(size_t size) {
  return fmt::format("a frame of {} bytes is over the limit of {}", size, kMaxFrameBytes);
}

// Cuts a stream of bytes into frames.
class FrameReader {
 public:
  // Takes from `bytes` up to the end of one frame.
  std::optional<std::string> take(std::string_view& bytes) {
    if (!fill(header_, sizeof(FrameLength), bytes)) return std::nullopt;
    FrameLength length = 0;
    std::memcpy(&length, header_.data(), sizeof length);
    if (length > kMaxFrameBytes) throw Error(too_long(length));
    body_.reserve(length);
    if (!fill(body_, length, bytes)) return std::nullopt;
    header_.clear();
    return std::exchange(body_, {});
  }

 private:
  static bool fill(std::string& part, size_t size, std::string_view& bytes) {
    const std::string_view taken = bytes.substr(0, size - part.size());
    part += taken;
    bytes.remove_prefix(taken.size());
    return part.size() == size;
  }

  std::string header_;
  std::string body_;
};

class TlsChannel final : public Channel {
 public:
  explicit TlsChannel(TlsSession session)
      : session_(std::move(session)),
        local_host_(SocketAddress::local_end(session_.socket()).host()),
        peer_host_(SocketAddress::far_end(session_.socket()).host()) {}

  ~TlsChannel() override {
    stopping_ = true;
    bell_.ring();
    if (thread_.joinable()) thread_.join();
    flush(SIZE_MAX);
  }

  void start(ChannelHandlers handlers) override {
    thread_ = std::thread([this, handlers = std::move(handlers)] { run(handlers); });
  }

  // Writing from the caller's thread saves a wake-up on every step.
  void send(std::string frame) override {
    const std::lock_guard lock(mutex_);
    if (closed_) return;
    if (frame.size() > kMaxFrameBytes) return close(too_long(frame.size()));
    if (queued_bytes_ + frame.size() > kMaxQueuedBytes) {
      return close(fmt::format("the other end has left {} MiB unread", queued_bytes_ >> 20));
    }
    const bool was_idle = queue_.empty();
    enqueue(std::move(frame));
    if (!was_idle) return;
    flush(kWriteAllowance);
    if (!queue_.empty()) bell_.ring();
  }

  const std::string& local_host() const override { return local_host_; }
  const std::string& peer_host() const override { return peer_host_; }

 private:
  // These three need the mutex.
  void enqueue(std::string frame) {
    const auto length = static_cast<FrameLength>(frame.size());
    queued_bytes_ += sizeof length + length;
    std::string& header = queue_.emplace_back(reinterpret_cast<const char*>(&length), sizeof length);
    if (length < kRecordBytes) {
      header += frame;
    } else {
      queue_.push_back(std::move(frame));
    }
  }

  void flush(size_t allowance) {
    try {
      while (!queue_.empty() && allowance > 0) {
        const size_t moved = session_.write(std::string_view(queue_.front()).substr(front_sent_));
        if (moved == 0) return;
        allowance -= std::min(allowance, moved);
        queued_bytes_ -= moved;
        front_sent_ += moved;
        if (front_sent_ < queue_.front().size()) continue;
        queue_.pop_front();
        front_sent_ = 0;
      }
    } catch (const Error& error) {
      close(error.what());
    }
  }

  void close(const std::string& reason) {
    if (closed_) return;
    closed_ = reason;
    queue_.clear();
    shutdown(session_.socket(), SHUT_RDWR);
    bell_.ring();
  }

  void run(const ChannelHandlers& handlers) {
    std::string reason;
    try {
      while (!stopping_) exchange(handlers);
    } catch (const std::exception& error) {
      const std::lock_guard lock(mutex_);
      close(error.what());
      reason = *closed_;
    }
    try {
      if (!stopping_) handlers.closed(reason);
    } catch (const std::exception& error) {
      log::error("while closing a channel: {}", error.what());
    }
  }

  // Moves what it can in both directions, or else sleeps.
  void exchange(const ChannelHandlers& handlers) {
    std::unique_lock lock(mutex_);
    flush(kWriteAllowance);
    if (closed_) throw Error(*closed_);
    std::string_view bytes(record_.data(), session_.read(record_));
    const short events = queue_.empty() ? POLLIN : POLLIN | POLLOUT;
    lock.unlock();

    if (bytes.empty()) {
      std::array watched{bell_.watch(), pollfd{session_.socket(), events, 0}};
      poll_until(watched);
      if (watched[0].revents != 0) bell_.silence();
    }
    while (!bytes.empty() && !stopping_) {
      if (auto frame = reader_.take(bytes)) handlers.frame(std::move(*frame));
    }
  }

  std::mutex mutex_;
  TlsSession session_;
  std::deque<std::string> queue_;
  size_t front_sent_ = 0;
  size_t queued_bytes_ = 0;
  std::optional<std::string> closed_;  // the reason

  const std::string local_host_;
  const std::string peer_host_;
  std::array<char, kRecordBytes> record_{};
  FrameReader reader_;
  Bell bell_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

Descriptor open_connection(const std::string& address) {
  constexpr std::string_view kInherited = "fd:";
  if (!address.starts_with(kInherited)) return connect_to(address, kHandshakeTimeout);
  int socket = -1;
  const char* end = address.data() + address.size();
  if (std::from_chars(address.data() + kInherited.size(), end, socket).ptr != end) {
    fail("'{}' does not name a descriptor", address);
  }
  return adopt_socket(socket);
}

}  // namespace

std::unique_ptr<Channel> make_channel(TlsSession session) {
  return std::make_unique<TlsChannel>(std::move(session));
}

}  // namespace cleave::comm

namespace cleave {

std::unique_ptr<Channel> connect_channel(const std::string& address, const std::string& secret) {
  using namespace comm;
  const TlsContext context(TlsContext::Side::client, secret);
  TlsSession session(context, open_connection(address));
  const Clock::time_point deadline = Clock::now() + kHandshakeTimeout;
  try {
    while (!session.handshake()) {
      pollfd watched = session.watch();
      if (!poll_until({&watched, 1}, deadline) || Clock::now() > deadline) {
        throw Unavailable(fmt::format("no answer in {} s", kHandshakeTimeout.count()));
      }
    }
  } catch (const WrongSecret&) {
    fail("the server at {} has another secret", address);
  } catch (const Unavailable& error) {
    throw Unavailable(fmt::format("cannot join {}: {}", address, error.what()));
  } catch (const Error& error) {
    fail("{} is not where a Cleave server takes in workers ({})", address, error.what());
  }
  return make_channel(std::move(session));
}

}  // namespace cleave
