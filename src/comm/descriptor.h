#pragma once

#include <poll.h>
#include <unistd.h>

#include <chrono>
#include <span>
#include <string>
#include <utility>

namespace cleave::comm {

using Clock = std::chrono::steady_clock;

// An open file, pipe or socket.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    if (fd_ >= 0) ::close(fd_);
  }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_;
};

// Lets any thread end another's poll.
class Bell {
 public:
  Bell();

  void ring() const;
  void silence() const;
  pollfd watch() const { return {event_.get(), POLLIN, 0}; }

 private:
  Descriptor event_;
};

// Whether anything became ready. A deadline in the past only looks.
bool poll_until(std::span<pollfd> watched, Clock::time_point deadline = Clock::time_point::max());

// Unlike its number, this tells a socket or pipe from a later one. It is 0 for a closed descriptor.
ino_t inode_of(int descriptor);

// What errno says.
std::string system_reason();

}  // namespace cleave::comm
