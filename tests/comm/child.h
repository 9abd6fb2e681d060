#pragma once

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <functional>
#include <string>

#include "comm/descriptor.h"

namespace cleave::comm {

// Only a failing test waits this long.
inline constexpr std::chrono::seconds kPatience{60};

inline std::array<Descriptor, 2> socket_pair(int type = SOCK_STREAM) {
  std::array<int, 2> ends{};
  socketpair(AF_UNIX, type, 0, ends.data());
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

// A forked process and a line to it. Make it before anything that starts a thread.
class Child {
 public:
  // `body` gets the child's end of the line.
  explicit Child(const std::function<void(Child&)>& body) {
    auto ends = socket_pair(SOCK_SEQPACKET);
    pid_ = fork();
    line_ = std::move(ends[pid_ == 0]);
    if (pid_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      body(*this);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "child: %s\n", error.what());
    }
    _exit(0);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    kill();
    waitpid(pid_, nullptr, 0);
  }

  void tell(const std::string& text) const { send(line_.get(), text.data(), text.size(), MSG_NOSIGNAL); }
  std::string hear() const {
    std::string text(4096, '\0');
    text.resize(std::max<ssize_t>(0, recv(line_.get(), text.data(), text.size(), 0)));
    return text;
  }

  // It is left a zombie, as by a parent that has not noticed yet.
  void kill() const { signal_and_wait(SIGKILL, WEXITED); }
  void freeze() const { signal_and_wait(SIGSTOP, WSTOPPED | WEXITED); }
  void thaw() const { ::kill(pid_, SIGCONT); }

 private:
  void signal_and_wait(int signal, int until) const {
    ::kill(pid_, signal);
    siginfo_t info{};
    waitid(P_PID, pid_, &info, until | WNOWAIT);
  }

  pid_t pid_;
  Descriptor line_;
};

// What `action` throws; empty if nothing.
template <class Kind>
std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Kind& error) {
    return error.what();
  }
  return "";
}

}  // namespace cleave::comm

#define EXPECT_SAYS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)
