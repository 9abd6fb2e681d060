#include "tune/build_contest.h"

#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <optional>
#include <sstream>
#include <thread>
#include <utility>

#include "base/error.h"
#include "cluster/coordinator/child_process.h"
#include "comm/descriptor.h"

// The child greets with one line. Then, for each line with a workload's index, it answers "SECONDS DIGEST".
namespace cleave::tune {
namespace {

// It also covers the tokens that a Rig makes up, and how it digests the results.
constexpr int kContestVersion = 1;
constexpr size_t kMaxLineBytes = 4096;
constexpr std::chrono::milliseconds kPollInterval{100};

std::string greeting(const std::vector<Workload>& workloads) {
  std::string line = fmt::format("version {}", kContestVersion);
  for (const Workload& workload : workloads)
    line += fmt::format(", {} steps of {}", workload.steps, describe(workload));
  return line;
}

// A peer that is gone shows at the next read.
void send_line(int socket, const std::string& text) {
  const std::string line = text + '\n';
  send(socket, line.data(), line.size(), MSG_NOSIGNAL);
}

// Nothing once the peer has hung up.
std::optional<std::string> receive_line(int socket, const StopRequest& stop) {
  std::string line;
  while (line.size() < kMaxLineBytes) {
    pollfd watched{socket, POLLIN, 0};
    while (!comm::poll_until({&watched, 1}, comm::Clock::now() + kPollInterval)) {
      if (stop()) throw Stopped();
    }
    char byte = 0;
    if (recv(socket, &byte, 1, 0) != 1) return std::nullopt;
    if (byte == '\n') break;
    line += byte;
  }
  return line;
}

class Child {
 public:
  Child(std::string name, const Build& build, const StopRequest& stop)
      : Child(std::move(name), build, stop, make_socket_pair()) {}

  void expect(const std::string& wanted) {
    if (const std::string line = receive(); line != wanted)
      fail("{} measures other things than this build: '{}', not '{}'", name_, line, wanted);
  }

  Sample run(int workload) {
    send_line(socket_.get(), std::to_string(workload));
    const std::string line = receive();
    Sample sample;
    if (!(std::istringstream(line) >> sample.seconds >> sample.digest) || !(sample.seconds > 0))
      fail("{} answered '{}', which is not a time and a digest", name_, line);
    return sample;
  }

 private:
  Child(std::string name, const Build& build, const StopRequest& stop, std::pair<int, int> ends)
      : name_(std::move(name)),
        stop_(stop),
        socket_(ends.first),
        process_(build.program, build.arguments, {}, ends.second) {}

  std::string receive() {
    if (std::optional<std::string> line = receive_line(socket_.get(), stop_)) return std::move(*line);
    for (; !process_.ending(); std::this_thread::sleep_for(kPollInterval)) {
      if (stop_()) throw Stopped();
    }
    fail("{} {}", name_, *process_.ending());
  }

  std::string name_;
  const StopRequest& stop_;
  comm::Descriptor socket_;
  ChildProcess process_;
};

class BuildContest final : public Contest {
 public:
  BuildContest(std::array<Build, 2> builds, std::string greeting, StopRequest stop)
      : builds_(std::move(builds)), greeting_(std::move(greeting)), stop_(std::move(stop)) {}

  Sample run(Side side, int workload) override {
    const auto index = static_cast<size_t>(side);
    std::optional<Child>& child = children_[index];
    if (!child) {
      const Build& build = builds_[index];
      child.emplace(
          fmt::format("the {} ({})", side == Side::baseline ? "baseline" : "candidate", build.program), build,
          stop_);
      child->expect(greeting_);
    }
    return child->run(workload);
  }

  void renew() override {
    for (std::optional<Child>& child : children_) child.reset();
  }

 private:
  std::array<Build, 2> builds_;
  std::string greeting_;
  StopRequest stop_;
  std::array<std::optional<Child>, 2> children_;
};

}  // namespace

std::unique_ptr<Contest> make_build_contest(std::array<Build, 2> builds,
                                            const std::vector<Workload>& workloads, StopRequest stop) {
  return std::make_unique<BuildContest>(std::move(builds), greeting(workloads), std::move(stop));
}

void answer_contest(const Setup& setup, const Tuning& tuning) {
  constexpr int kSocket = ChildProcess::kSocket;
  struct stat status {};
  if (fstat(kSocket, &status) != 0 || !S_ISSOCK(status.st_mode))
    fail("only `cleave tune --gate` can start a contestant");
  // A kernel that is being worked on may print, and standard output is for the parent's verdict.
  dup2(STDERR_FILENO, STDOUT_FILENO);
  Rig rig(setup, tuning, Rig::Digests::on);
  send_line(kSocket, greeting(setup.workloads));
  while (const std::optional<std::string> line = receive_line(kSocket, [] { return false; })) {
    size_t workload = 0;
    if (!(std::istringstream(*line) >> workload) || workload >= setup.workloads.size())
      fail("there is no workload '{}'", *line);
    const Sample sample = rig.run(static_cast<int>(workload), tuning);
    send_line(kSocket, fmt::format("{} {}", sample.seconds, sample.digest));
  }
}

}  // namespace cleave::tune
