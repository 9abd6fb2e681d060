#include "comm/descriptor.h"

#include <sys/eventfd.h>
#include <sys/stat.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace cleave::comm {

Bell::Bell() : event_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!event_) fail("cannot make an event descriptor: {}", system_reason());
}

void Bell::ring() const { eventfd_write(event_.get(), 1); }

void Bell::silence() const {
  eventfd_t rings = 0;
  eventfd_read(event_.get(), &rings);
}

bool poll_until(std::span<pollfd> watched, Clock::time_point deadline) {
  while (true) {
    const Clock::time_point now = Clock::now();
    const std::chrono::nanoseconds left = std::max(deadline, now) - now;
    const timespec timeout{left.count() / std::nano::den, left.count() % std::nano::den};
    const int ready = ppoll(watched.data(), watched.size(), &timeout, nullptr);
    if (ready >= 0 || errno != EINTR) return ready > 0;
  }
}

ino_t inode_of(int descriptor) {
  struct stat status {};
  fstat(descriptor, &status);
  return status.st_ino;
}

std::string system_reason() { return std::generic_category().message(errno); }

}  // namespace cleave::comm
