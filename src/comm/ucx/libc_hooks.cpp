#include "comm/ucx/libc_hooks.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <atomic>
#include <cerrno>
#include <map>
#include <mutex>
#include <string_view>

namespace cleave::comm {
namespace {

thread_local const SocketHook::Handler* socket_handler = nullptr;

struct AcceptHandlers {
  std::mutex mutex;
  std::map<ino_t, AcceptHook::Handler> by_listener;
};

// Never destroyed, since other threads may still accept while the program exits.
AcceptHandlers& accept_handlers() {
  static auto* const handlers = new AcceptHandlers;
  return *handlers;
}

bool admits(int listener, int socket) {
  AcceptHandlers& handlers = accept_handlers();
  const std::lock_guard lock(handlers.mutex);
  const auto found = handlers.by_listener.find(inode_of(listener));
  return found == handlers.by_listener.end() || found->second(socket);
}

template <class Function>
Function* from_libc(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

bool is_ucx_segment(std::string_view name) { return name.starts_with("/ucx_shm_posix_"); }

// UCX would make a file in /dev/shm, fill it, and only then unlink it: a kill in between leaves it behind,
// and a container's /dev/shm has room for few. The peer opens /proc/PID/fd/N either way.
int make_segment() {
  const Descriptor memory(memfd_create("cleave link", MFD_CLOEXEC));
  if (!memory || fchmod(memory.get(), S_IRUSR | S_IWUSR) != 0) return -1;
  // A peer may open N just after the link has closed, and must not find another file there. So segments take
  // turns through numbers that other files seldom reach, below the usual limit of 1024.
  static std::atomic<unsigned> made = 0;
  return fcntl(memory.get(), F_DUPFD_CLOEXEC, 512 + made++ % 384);
}

}  // namespace

SocketHook::SocketHook(Handler handler) : handler_(std::move(handler)) {
  if (handler_) socket_handler = &handler_;
}

SocketHook::~SocketHook() { socket_handler = nullptr; }

AcceptHook::AcceptHook(int listener, Handler handler) : listener_(inode_of(listener)) {
  const std::lock_guard lock(accept_handlers().mutex);
  accept_handlers().by_listener[listener_] = std::move(handler);
}

AcceptHook::~AcceptHook() {
  const std::lock_guard lock(accept_handlers().mutex);
  accept_handlers().by_listener.erase(listener_);
}

}  // namespace cleave::comm

using namespace cleave::comm;

extern "C" int listen(int socket, int backlog) noexcept {
  static auto* const next = from_libc<int(int, int)>("listen");
  if (socket_handler != nullptr && !(*socket_handler)(socket, {})) return -1;
  return next(socket, backlog);
}

extern "C" int connect(int socket, const sockaddr* target, socklen_t size) {
  static auto* const next = from_libc<int(int, const sockaddr*, socklen_t)>("connect");
  if (socket_handler != nullptr && !(*socket_handler)(socket, SocketAddress(target))) return -1;
  return next(socket, target, size);
}

extern "C" int accept(int listener, sockaddr* peer, socklen_t* size) {
  static auto* const next = from_libc<int(int, sockaddr*, socklen_t*)>("accept");
  const int socket = next(listener, peer, size);
  if (socket < 0 || admits(listener, socket)) return socket;
  close(socket);
  errno = EAGAIN;
  return -1;
}

extern "C" int shm_open(const char* name, int flags, mode_t mode) {
  static auto* const next = from_libc<int(const char*, int, mode_t)>("shm_open");
  return is_ucx_segment(name) ? make_segment() : next(name, flags, mode);
}

extern "C" int shm_unlink(const char* name) {
  static auto* const next = from_libc<int(const char*)>("shm_unlink");
  return is_ucx_segment(name) ? 0 : next(name);
}
