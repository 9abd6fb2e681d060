#include "cluster/coordinator/child_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <string_view>
#include <system_error>

#include "base/error.h"

namespace cleave {
namespace {

constexpr int kCannotRun = 127;

std::vector<char*> pointers(std::vector<std::string>& strings) {
  std::vector<char*> list;
  list.reserve(strings.size() + 1);
  for (std::string& text : strings) list.push_back(text.data());
  list.push_back(nullptr);
  return list;
}

// Between fork and exec, only system calls are safe.
[[noreturn]] void become(const char* program, char** arguments, char** variables, int socket, pid_t parent) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(kCannotRun);
  signal(SIGINT, SIG_IGN);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  dup2(socket, ChildProcess::kSocket);
  fcntl(ChildProcess::kSocket, F_SETFD, 0);
  closefrom(ChildProcess::kSocket + 1);
  execvpe(program, arguments, variables);
  _exit(kCannotRun);
}

}  // namespace

ChildProcess::ChildProcess(const std::string& program, std::vector<std::string> arguments,
                           std::vector<std::string> variables, int socket) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with("CLEAVE_")) variables.emplace_back(*entry);
  }
  std::vector<char*> argument_list = pointers(arguments);
  std::vector<char*> variable_list = pointers(variables);
  const pid_t parent = getpid();
  pid_ = fork();
  if (pid_ == 0) become(program.c_str(), argument_list.data(), variable_list.data(), socket, parent);
  const int cause = errno;
  close(socket);
  if (pid_ < 0) fail("cannot start {}: {}", program, std::generic_category().message(cause));
}

ChildProcess::~ChildProcess() {
  kill();
  while (!ending_ && waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

void ChildProcess::kill() const {
  if (!ending_) ::kill(pid_, SIGKILL);
}

const std::optional<std::string>& ChildProcess::ending() {
  int status = 0;
  if (ending_ || waitpid(pid_, &status, WNOHANG) == 0) return ending_;
  if (WIFSIGNALED(status)) return ending_ = fmt::format("was killed by signal {}", WTERMSIG(status));
  if (WEXITSTATUS(status) == kCannotRun) return ending_ = "could not be run";
  return ending_ = fmt::format("exited with status {}", WEXITSTATUS(status));
}

std::pair<int, int> make_socket_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail("cannot make a socket pair: {}", std::generic_category().message(errno));
  }
  return {ends[0], ends[1]};
}

}  // namespace cleave
