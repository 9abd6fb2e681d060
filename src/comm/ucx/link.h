#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/fabric.h"
#include "comm/ucx/port.h"

namespace cleave::comm {

class UcxLink;

// What a fabric shares with its links.
struct LinkSet {
  std::mutex mutex;  // for everything here and in the links: the owner and the background thread take turns
  std::vector<UcxLink*> links;
  bool changed = false;  // since the last wait
  Clock::time_point last_activity;
  std::atomic<bool> long_send = false;  // one could not leave at once; read without the mutex
};

// It offers a port of each kind that it was given, and keeps the one that suits the peer.
class UcxLink final : public Link {
 public:
  UcxLink(LinkSet& set, const LinkKey& key, std::unique_ptr<Port> shared, std::unique_ptr<Port> network);
  ~UcxLink() override;

  const std::string& address() const override { return address_; }
  void connect(const std::string& peer_address) override;
  LinkState state() const override;
  std::string failure() const override;
  std::string transport() const override;
  void send(int slot, std::span<const std::byte> message) override;
  bool sending(int slot) const override;
  void expect(int slot, std::span<std::byte> buffer) override;
  std::optional<size_t> received(int slot) override;
  uint64_t signs_of_life() const override;

  // For the fabric, which holds the mutex.
  Port* port() const { return port_.get(); }  // null before connect(), and once broken
  bool progress();                            // whether any data moved
  void beat();
  void peer_hung_up();

 private:
  struct Slot {
    std::optional<std::span<const std::byte>> unsent;  // until the link is up
    Transfer outgoing;
    std::optional<std::span<std::byte>> unposted;  // until it has a port
    Transfer incoming;
    std::optional<size_t> arrived;
  };

  // Longer than fits in a shared-memory queue's entry, so that sending it maps the peer's buffers at once.
  using Greeting = std::array<std::byte, 256>;

  template <class Step>
  void attempt(Step step);
  void choose_port(const std::string& peer_address);
  Greeting greeting(const std::string& from, const std::string& to) const;
  void settle();
  void settle_greetings();
  void settle_slot(int index);
  void break_off(const std::string& reason);
  void release();

  LinkSet& set_;
  const LinkKey key_;
  ucp_tag_t first_tag_ = 0;  // the slots' tags, then that of beats; they come from the key
  std::unique_ptr<Port> shared_offer_;
  std::unique_ptr<Port> network_offer_;
  std::unique_ptr<Port> port_;
  std::string neighbourhood_;
  std::string address_;

  LinkState state_ = LinkState::connecting;
  std::string failure_;
  std::string transport_;
  uint64_t signs_of_life_ = 0;

  Greeting own_greeting_{};
  Greeting due_greeting_{};
  Greeting heard_greeting_{};
  Transfer signal_out_;  // the greeting, then beats
  Transfer signal_in_;
  std::array<Slot, kLinkSlots> slots_;
};

}  // namespace cleave::comm
