#include "comm/ucx/link.h"

#include <openssl/crypto.h>

#include <cstring>
#include <sstream>

#include "base/error.h"
#include "comm/crypto.h"

namespace cleave::comm {
namespace {

constexpr ucp_tag_t kGreetingTag = 0;
constexpr std::string_view kNoPort = "-";
constexpr int kProgressRounds = 16;  // before the other links have their turn

// UCX trusts an address blindly, so a damaged one, or one of another format, must not get that far.
std::string with_checksum(const std::string& fields) {
  return fields + " " + to_hex(as_text(keyed_digest("cleave link address 1", fields)).substr(0, 8));
}

std::string_view address_of(const std::unique_ptr<Port>& port) { return port ? port->address() : kNoPort; }

}  // namespace

UcxLink::UcxLink(LinkSet& set, const LinkKey& key, std::unique_ptr<Port> shared,
                 std::unique_ptr<Port> network)
    : set_(set),
      key_(key),
      shared_offer_(std::move(shared)),
      network_offer_(std::move(network)),
      neighbourhood_(neighbourhood()),
      address_(with_checksum(
          fmt::format("{} {} {}", neighbourhood_, address_of(shared_offer_), address_of(network_offer_)))) {
  std::memcpy(&first_tag_, keyed_digest(as_text(key_), "tags").data(), sizeof first_tag_);
  const std::lock_guard lock(set_.mutex);
  set_.links.push_back(this);
}

UcxLink::~UcxLink() {
  const std::lock_guard lock(set_.mutex);
  std::erase(set_.links, this);
  release();
}

template <class Step>
void UcxLink::attempt(Step step) {
  if (state_ == LinkState::broken) return;
  try {
    step();
    if (port_) settle();
  } catch (const Error& error) {
    break_off(error.what());
  }
}

void UcxLink::connect(const std::string& peer_address) {
  const std::lock_guard lock(set_.mutex);
  if (port_) throw std::logic_error("a link connects only once");
  attempt([&] {
    choose_port(peer_address);
    own_greeting_ = greeting(address_, peer_address);
    due_greeting_ = greeting(peer_address, address_);
    signal_in_ = port_->receive(kGreetingTag, heard_greeting_);
    signal_out_ = port_->send(kGreetingTag, own_greeting_);
  });
}

// Both ends see the same two addresses, and so make the same choice.
void UcxLink::choose_port(const std::string& peer_address) {
  if (with_checksum(peer_address.substr(0, peer_address.rfind(' '))) != peer_address) {
    fail("the peer's address is garbled");
  }
  std::string peer_neighbourhood, shared, network;
  std::istringstream(peer_address) >> peer_neighbourhood >> shared >> network;
  const bool near = shared_offer_ && shared != kNoPort && peer_neighbourhood == neighbourhood_;
  if (!near && (!network_offer_ || network == kNoPort)) {
    fail(
        "the two ends cannot share memory (that needs one machine, user and container), and {} has no "
        "network address for the link",
        network_offer_ ? "the peer" : "this one");
  }
  port_ = std::move(near ? shared_offer_ : network_offer_);
  shared_offer_.reset();
  network_offer_.reset();
  port_->connect(near ? shared : network);
}

// It shows the key without telling it, and is good for only one direction of one link.
UcxLink::Greeting UcxLink::greeting(const std::string& from, const std::string& to) const {
  const Digest proof = keyed_digest(as_text(key_), from + "\n" + to);
  Greeting padded{};
  std::memcpy(padded.data(), proof.data(), proof.size());
  return padded;
}

LinkState UcxLink::state() const {
  const std::lock_guard lock(set_.mutex);
  return state_;
}

std::string UcxLink::failure() const {
  const std::lock_guard lock(set_.mutex);
  return failure_;
}

std::string UcxLink::transport() const {
  const std::lock_guard lock(set_.mutex);
  return transport_;
}

uint64_t UcxLink::signs_of_life() const {
  const std::lock_guard lock(set_.mutex);
  return signs_of_life_;
}

void UcxLink::send(int slot, std::span<const std::byte> message) {
  const std::lock_guard lock(set_.mutex);
  Slot& lane = slots_.at(slot);
  if (lane.unsent || lane.outgoing) throw std::logic_error("the slot is still sending");
  attempt([&] { lane.unsent = message; });
  if (lane.outgoing) set_.long_send = true;
  set_.last_activity = Clock::now();
}

bool UcxLink::sending(int slot) const {
  const std::lock_guard lock(set_.mutex);
  return slots_.at(slot).unsent || slots_.at(slot).outgoing;
}

void UcxLink::expect(int slot, std::span<std::byte> buffer) {
  const std::lock_guard lock(set_.mutex);
  Slot& lane = slots_.at(slot);
  if (lane.unposted || lane.incoming) throw std::logic_error("the slot already expects a message");
  attempt([&] { lane.unposted = buffer; });
}

std::optional<size_t> UcxLink::received(int slot) {
  const std::lock_guard lock(set_.mutex);
  return std::exchange(slots_.at(slot).arrived, std::nullopt);
}

bool UcxLink::progress() {
  if (!port_) return false;
  int rounds = 0;
  attempt([&] {
    while (rounds < kProgressRounds && port_->progress()) ++rounds;
  });
  // Part of a message counts too, coming or going: a long one may take a while.
  if (state_ == LinkState::up) signs_of_life_ += rounds;
  return rounds > 0;
}

void UcxLink::beat() {
  if (state_ != LinkState::up || signal_out_) return;
  attempt([&] { signal_out_ = port_->send(first_tag_ + kLinkSlots, {}); });
}

void UcxLink::peer_hung_up() {
  while (progress()) {
    // What it sent before it went is still delivered.
  }
  attempt([] { fail("the peer has gone"); });
}

// Starts the transfers that can start, and takes note of those that have ended.
void UcxLink::settle() {
  if (state_ == LinkState::connecting) settle_greetings();
  for (int slot = 0; slot < kLinkSlots; ++slot) settle_slot(slot);
  if (state_ == LinkState::up) {
    Port::sent(signal_out_);
    while (!signal_in_ || Port::received(signal_in_))
      signal_in_ = port_->receive(first_tag_ + kLinkSlots, {});
  }
  port_->throw_if_lost();
}

void UcxLink::settle_greetings() {
  if (Port::received(signal_in_) &&
      CRYPTO_memcmp(heard_greeting_.data(), due_greeting_.data(), due_greeting_.size()) != 0) {
    fail("the peer does not have this link's key");
  }
  if (!Port::sent(signal_out_) || signal_in_) return;
  port_->throw_if_lost();
  port_->stop_listening();
  transport_ = port_->transport();
  state_ = LinkState::up;
  set_.changed = true;
}

void UcxLink::settle_slot(int index) {
  Slot& slot = slots_[index];
  const ucp_tag_t tag = first_tag_ + index;
  if (slot.unposted) slot.incoming = port_->receive(tag, *std::exchange(slot.unposted, std::nullopt));
  if (state_ != LinkState::up) return;

  if (!slot.arrived) {
    slot.arrived = Port::received(slot.incoming);
    set_.changed |= slot.arrived.has_value();
  }
  if (!slot.unsent && !slot.outgoing) return;
  if (slot.unsent) slot.outgoing = port_->send(tag, *std::exchange(slot.unsent, std::nullopt));
  set_.changed |= Port::sent(slot.outgoing);
}

void UcxLink::break_off(const std::string& reason) {
  state_ = LinkState::broken;
  failure_ = reason;
  set_.changed = true;
  release();
}

// Messages that have arrived whole can still be collected.
void UcxLink::release() {
  signal_in_.reset();
  signal_out_.reset();
  for (Slot& slot : slots_) slot = {.arrived = slot.arrived};
  port_.reset();
  shared_offer_.reset();
  network_offer_.reset();
}

}  // namespace cleave::comm
