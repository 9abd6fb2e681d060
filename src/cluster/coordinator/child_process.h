#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace cleave {

// A program that dies with the thread that started it, however that ends. It stays in our process group, but
// ignores Ctrl-C, so that the server can finish its requests first.
class ChildProcess {
 public:
  // The descriptor that `socket` becomes in the child.
  static constexpr int kSocket = 3;

  // `program` is looked for on PATH. The child gets our environment less the CLEAVE_ variables, which hold
  // keys and settings that are not its own, plus `variables`, each "NAME=value". Closes `socket` here.
  ChildProcess(const std::string& program, std::vector<std::string> arguments,
               std::vector<std::string> variables, int socket);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;

  // Kills it and waits for it.
  ~ChildProcess();

  void kill() const;

  // How it ended, once it has: "exited with status 1".
  const std::optional<std::string>& ending();

 private:
  pid_t pid_;
  std::optional<std::string> ending_;
};

// Both ends are closed on exec.
std::pair<int, int> make_socket_pair();

}  // namespace cleave
