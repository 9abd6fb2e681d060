#include "cluster/member/join.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <utility>

#include "base/error.h"
#include "base/host.h"
#include "base/log.h"
#include "cluster/member/roles.h"
#include "device/device.h"

namespace cleave {
namespace {

std::string machine_id() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

[[noreturn]] void work(Membership& membership, const JoinOptions& options, int threads) {
  const ClusterSettings& settings = membership.settings();
  const std::vector<std::string> kernels = available_kernels();
  if (std::ranges::find(kernels, settings.kernels) == kernels.end()) {
    fail(
        "the server computes with the {} kernels, which this CPU cannot run; start the server with --kernels "
        "{}",
        settings.kernels, kernels.front());
  }
  const ModelParts parts = options.open_model(settings.model, settings.precision);
  if (parts.fingerprint() != settings.fingerprint) {
    fail("{}: the checkpoint differs from the server's, which is {}", parts.checkpoint().path().string(),
         settings.model);
  }
  // A tenth is left for buffers and for the rest of the machine.
  const WorkerMeans means{
      threads, options.memory_bytes ? *options.memory_bytes : available_memory() / 10 * 9,
      options.find_tuning ? options.find_tuning(parts, settings.kernels, threads) : Tuning{}};
  if (options.role == Role::attention) work_on_attention(membership, parts, means);
  work_on_experts(membership, parts, means);
}

}  // namespace

void join_and_work(std::unique_ptr<Channel> channel, const JoinOptions& options) {
  const int threads = options.threads ? *options.threads : usable_cores();
  const std::string server = channel->peer_host();
  Membership membership(std::move(channel), {.role = options.role,
                                             .name = options.name,
                                             .machine = machine_id(),
                                             .pid = getpid(),
                                             .threads = threads});
  if (!server.empty()) log::info("joined the server at {} as an {} worker", server, role_name(options.role));
  try {
    work(membership, options, threads);
  } catch (const Unavailable&) {
    throw;
  } catch (const std::exception& error) {
    membership.send(Failed{error.what()});
    throw;
  }
}

}  // namespace cleave
