#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

// The data plane: messages between two workers, from one preallocated buffer into another, over UCX.
namespace cleave {

// Independent lanes of a link, one for each micro-batch.
inline constexpr int kLinkSlots = 2;

// Made for one link, and told only to its two ends.
using LinkKey = std::array<uint8_t, 16>;

enum class LinkState : uint8_t { connecting, up, broken };

// One end of a connection. Each has resources of its own, so a peer that dies or freezes half-way through a
// message harms no other link. Destroying it never blocks, and its buffers are untouched from then on.
class Link {
 public:
  virtual ~Link() = default;

  // Both ends connect to the other's address. The link is up once the peer has shown that it has the key.
  virtual const std::string& address() const = 0;
  virtual void connect(const std::string& peer_address) = 0;

  // Nothing below throws because of the peer: the link just becomes broken, and stays so.
  virtual LinkState state() const = 0;
  virtual std::string failure() const = 0;    // why it is broken
  virtual std::string transport() const = 0;  // "shared memory", "tcp" or "rdma", once it is up

  // One message at a time in each slot; it stays untouched while sending(slot).
  virtual void send(int slot, std::span<const std::byte> message) = 0;
  virtual bool sending(int slot) const = 0;

  // The slot's next message goes into `buffer`; a longer one breaks the link. received() gives its size once.
  virtual void expect(int slot, std::span<std::byte> buffer) = 0;
  virtual std::optional<size_t> received(int slot) = 0;

  // Grows whenever anything arrives, the beats of a Busy peer included.
  virtual uint64_t signs_of_life() const = 0;
};

struct FabricOptions {
  std::string host;  // an IP address of this machine, whose interface is used; empty for no network at all
  bool shared_memory = true;
};

// A process's links. One thread uses it and them; only wake() may be called from another.
class Fabric {
 public:
  virtual ~Fabric() = default;

  // Network connections from any address but `peer_host` are refused. The link must not outlive the fabric.
  virtual std::unique_ptr<Link> open(const LinkKey& key, const std::string& peer_host) = 0;

  // Moves data until something completes or changes on a link, wake() is called, or the time is up. Either
  // of those since the last wait counts too. It spins briefly if anything happened lately, then sleeps.
  virtual void wait(std::chrono::milliseconds timeout) = 0;
  virtual void wake() = 0;

  // While the owner computes, a background thread keeps long transfers moving and tells the peers a few
  // times a second that this end is alive.
  class Busy {
   public:
    explicit Busy(Fabric& fabric) : fabric_(fabric) { fabric_.set_busy(true); }
    Busy(const Busy&) = delete;
    Busy& operator=(const Busy&) = delete;
    ~Busy() { fabric_.set_busy(false); }

   private:
    Fabric& fabric_;
  };

 private:
  virtual void set_busy(bool busy) = 0;
};

std::unique_ptr<Fabric> make_fabric(const FabricOptions& options);

}  // namespace cleave
