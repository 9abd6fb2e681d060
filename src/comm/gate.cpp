#include <algorithm>
#include <atomic>
#include <cerrno>
#include <list>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "base/log.h"
#include "comm/socket.h"
#include "comm/tls_channel.h"

namespace cleave::comm {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxHandshakes = 128;
constexpr int kAcceptsAtOnce = 8;  // so that handshakes advance during a flood
constexpr int kRefusalsLoggedPerMinute = 10;

class RefusalLog {
 public:
  void write(const std::string& host, std::string_view reason) {
    if (const Clock::time_point now = Clock::now(); now >= minute_end_) {
      minute_end_ = now + 1min;
      count_ = 0;
    }
    if (count_ == kRefusalsLoggedPerMinute) return;
    const bool last = ++count_ == kRefusalsLoggedPerMinute;
    log::warning("refused {}: {}{}", host.empty() ? "a local worker" : "a connection from " + host, reason,
                 last ? " (further refusals in this minute are not logged)" : "");
  }

 private:
  Clock::time_point minute_end_;
  int count_ = 0;
};

struct Handshake {
  TlsSession session;
  std::string host;  // empty for a local worker, which is never hurried or pushed out
  Clock::time_point deadline;
};

class TlsGate final : public Gate {
 public:
  TlsGate(const std::string& secret, std::function<void(std::unique_ptr<Channel>)> admitted)
      : context_(TlsContext::Side::server, secret),
        admitted_(std::move(admitted)),
        thread_([this] { run(); }) {}

  ~TlsGate() override {
    stopping_ = true;
    bell_.ring();
    thread_.join();
  }

  std::string listen(const std::string& address) override {
    Descriptor listener = listen_on(address);
    std::string bound = SocketAddress::local_end(listener.get()).host_and_port();
    const std::lock_guard lock(mutex_);
    listeners_.push_back(std::move(listener));
    bell_.ring();
    return bound;
  }

  void adopt(int socket) override {
    Handshake handshake{TlsSession(context_, adopt_socket(socket)), "", Clock::time_point::max()};
    const std::lock_guard lock(mutex_);
    adopted_.push_back(std::move(handshake));
    bell_.ring();
  }

 private:
  void run() {
    while (!stopping_) {
      try {
        turn();
      } catch (const std::exception& error) {
        log::error("while taking in a worker: {}", error.what());
      }
    }
  }

  void turn() {
    const bool accepting = Clock::now() >= accept_again_;
    Clock::time_point deadline = accepting ? Clock::time_point::max() : accept_again_;
    std::vector<pollfd> watched{bell_.watch()};
    {
      const std::lock_guard lock(mutex_);
      handshakes_.splice(handshakes_.end(), adopted_);
      for (const Handshake& handshake : handshakes_) {
        watched.push_back(handshake.session.watch());
        deadline = std::min(deadline, handshake.deadline);
      }
      for (const Descriptor& listener : listeners_) {
        if (accepting) watched.push_back({listener.get(), POLLIN, 0});
      }
    }
    poll_until(watched, deadline);

    auto event = watched.begin();
    if (event++->revents != 0) bell_.silence();
    for (auto next = handshakes_.begin(); next != handshakes_.end();) advance(next++, event++->revents != 0);
    for (; event != watched.end(); ++event) {
      if (event->revents != 0) accept_some(event->fd);
    }
  }

  void advance(std::list<Handshake>::iterator handshake, bool ready) {
    try {
      if (!ready || !handshake->session.handshake()) {
        if (Clock::now() >= handshake->deadline) refuse(handshake, "it did not prove the secret in time");
        return;
      }
    } catch (const Error& error) {
      return refuse(handshake, error.what());
    }
    TlsSession session = std::move(handshake->session);
    handshakes_.erase(handshake);
    admitted_(make_channel(std::move(session)));
  }

  void accept_some(int listener) {
    for (int i = 0; i < kAcceptsAtOnce; ++i) {
      Descriptor socket = accept_from(listener);
      if (!socket) {
        // Out of descriptors, say: the listener stays ready, and must not be spun on.
        if (errno != EAGAIN && errno != ECONNABORTED) accept_again_ = Clock::now() + 100ms;
        return;
      }
      std::string host = SocketAddress::far_end(socket.get()).host();
      if (host.empty()) continue;  // already gone
      handshakes_.push_back(
          {TlsSession(context_, std::move(socket)), std::move(host), Clock::now() + kHandshakeTimeout});
      if (handshakes_.size() > kMaxHandshakes) make_room();
    }
  }

  // The host with the most unfinished handshakes loses its oldest.
  void make_room() {
    std::map<std::string_view, int> counts;
    for (const Handshake& handshake : handshakes_) counts[handshake.host] += !handshake.host.empty();
    refuse(std::ranges::max_element(handshakes_, {}, [&](const Handshake& one) { return counts[one.host]; }),
           "too many handshakes are unfinished");
  }

  void refuse(std::list<Handshake>::iterator handshake, std::string_view reason) {
    refusals_.write(handshake->host, reason);
    handshakes_.erase(handshake);
  }

  const TlsContext context_;
  const std::function<void(std::unique_ptr<Channel>)> admitted_;

  std::mutex mutex_;  // for these two
  std::vector<Descriptor> listeners_;
  std::list<Handshake> adopted_;

  std::list<Handshake> handshakes_;  // oldest first
  RefusalLog refusals_;
  Clock::time_point accept_again_;
  Bell bell_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace
}  // namespace cleave::comm

namespace cleave {

std::unique_ptr<Gate> make_gate(const std::string& secret,
                                std::function<void(std::unique_ptr<Channel>)> admitted) {
  return std::make_unique<comm::TlsGate>(secret, std::move(admitted));
}

}  // namespace cleave
