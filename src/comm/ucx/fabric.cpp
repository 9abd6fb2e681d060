#include "comm/fabric.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "base/error.h"
#include "comm/ucx/context.h"
#include "comm/ucx/link.h"

namespace cleave::comm {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kSpin = 1ms;
constexpr Clock::duration kHangUpCheck = 10ms;  // for an owner that never gets to sleep
constexpr Clock::duration kShortestNap = 100us;
constexpr Clock::duration kLongestNap = 4ms;
constexpr Clock::duration kLongestHelperNap = 20ms;  // each look takes a core from the computation
constexpr Clock::duration kBeat = 200ms;

// Where no event will come, look again: soon if data has just moved, seldom if none has.
Clock::duration nap_after(Clock::duration quiet, Clock::duration longest) {
  return std::clamp(quiet / 4, kShortestNap, longest);
}

class UcxFabric final : public Fabric {
 public:
  explicit UcxFabric(const FabricOptions& options) {
    if (options.host.empty() && !options.shared_memory) {
      fail("without shared memory, workers need a network address to exchange data");
    }
    if (options.shared_memory) shared_ = shared_memory_context();
    if (!options.host.empty()) {
      host_ = ucx_host(options.host);
      network_ = network_context(host_);
    }
    helper_ = std::thread([this] { help(); });
  }

  ~UcxFabric() override {
    stopping_ = true;
    helper_bell_.ring();
    helper_.join();
  }

  std::unique_ptr<Link> open(const LinkKey& key, const std::string& peer_host) override {
    std::unique_ptr<Port> shared, network;
    if (shared_) shared = std::make_unique<Port>(shared_.get(), nullptr);
    if (network_ && !peer_host.empty()) {
      const SocketAddress peer = ucx_host(peer_host);
      if (peer.family() == host_.family()) {
        network = std::make_unique<Port>(network_.get(), std::make_unique<TcpGuard>(host_, peer));
      }
    }
    return std::make_unique<UcxLink>(set_, key, std::move(shared), std::move(network));
  }

  void wait(std::chrono::milliseconds timeout) override {
    const std::lock_guard lock(set_.mutex);
    const Clock::time_point deadline = Clock::now() + std::min<std::chrono::milliseconds>(timeout, 24h * 365);
    while (true) {
      progress();
      const Clock::time_point now = Clock::now();
      if (now - last_poll_ > kHangUpCheck) sleep_until(now);
      const bool woken = woken_ && woken_.exchange(false);
      if (std::exchange(set_.changed, false) || woken || now >= deadline) return;

      const Clock::duration quiet = now - set_.last_activity;
      if (quiet < kSpin) {
        sched_yield();
      } else {
        sleep_until(arm() ? deadline : std::min(deadline, now + nap_after(quiet, kLongestNap)));
      }
    }
  }

  void wake() override {
    if (!woken_.exchange(true)) bell_.ring();
  }

 private:
  // The helper looks for itself whether the owner is busy, so this seldom costs a system call.
  void set_busy(bool busy) override {
    busy_depth_ += busy ? 1 : -1;
    if (!busy) return;
    const bool parked = helper_state_.exchange(Helper::needed) == Helper::parked;
    if (set_.long_send.exchange(false) || parked) helper_bell_.ring();
  }

  bool progress() {
    bool moved = false;
    for (UcxLink* link : set_.links) moved |= link->progress();
    if (moved) set_.last_activity = Clock::now();
    return moved;
  }

  bool arm() {
    bool armed = true;
    for (const UcxLink* link : set_.links) {
      if (link->port() != nullptr) armed &= link->port()->arm();
    }
    return armed;
  }

  void sleep_until(Clock::time_point deadline) {
    constexpr pollfd kNothing{-1, 0, 0};
    watched_.assign({bell_.watch()});
    for (const UcxLink* link : set_.links) {
      const Port* port = link->port();
      watched_.push_back(port != nullptr ? port->hang_up() : kNothing);
      watched_.push_back(port != nullptr ? port->activity() : kNothing);
    }
    poll_until(watched_, deadline);
    last_poll_ = Clock::now();
    if (watched_[0].revents != 0) bell_.silence();
    for (size_t i = 0; i < set_.links.size(); ++i) {
      if (watched_[1 + 2 * i].revents != 0) set_.links[i]->peer_hung_up();
    }
  }

  // The background thread.
  void help() {
    Clock::time_point last_needed, last_streamed, next_beat;
    bool just_moved = false;
    while (!stopping_) {
      const Clock::time_point now = Clock::now();
      if (helper_state_.exchange(Helper::watching) == Helper::needed || busy_depth_ > 0) last_needed = now;

      // An owner that holds the mutex is moving the data itself.
      if (std::unique_lock lock(set_.mutex, std::try_to_lock); lock && last_needed == now) {
        if (now >= next_beat) {
          for (UcxLink* link : set_.links) link->beat();
          next_beat = now + kBeat;
        }
        if (busy_depth_ > 0 && progress()) {
          // One short message is no reason to look more often.
          if (std::exchange(just_moved, true)) last_streamed = now;
          continue;
        }
      }
      just_moved = false;
      Helper expected = Helper::watching;
      const bool park =
          now - last_needed > kBeat && helper_state_.compare_exchange_strong(expected, Helper::parked);
      pollfd bell = helper_bell_.watch();
      const Clock::duration nap = nap_after(now - last_streamed, kLongestHelperNap);
      if (poll_until({&bell, 1}, park ? Clock::time_point::max() : now + nap)) {
        helper_bell_.silence();
        last_streamed = Clock::now();
      }
    }
  }

  enum class Helper : uint8_t { parked, watching, needed };

  UcxContext shared_{nullptr, nullptr};
  UcxContext network_{nullptr, nullptr};
  SocketAddress host_;
  LinkSet set_;

  Bell bell_;
  std::atomic<bool> woken_ = false;
  std::vector<pollfd> watched_;
  Clock::time_point last_poll_;

  std::atomic<int> busy_depth_ = 0;
  std::atomic<Helper> helper_state_ = Helper::watching;
  std::atomic<bool> stopping_ = false;
  Bell helper_bell_;
  std::thread helper_;
};

}  // namespace
}  // namespace cleave::comm

namespace cleave {

std::unique_ptr<Fabric> make_fabric(const FabricOptions& options) {
  return std::make_unique<comm::UcxFabric>(options);
}

}  // namespace cleave
