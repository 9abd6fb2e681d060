#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cluster/coordinator/launcher.h"
#include "cluster/model_parts.h"
#include "cluster/runner.h"
#include "comm/channel.h"

namespace cleave {

// The ways in for launched workers.
struct Entrances {
  std::function<void(int socket)> adopt;
  std::function<std::string(const std::string& host)> listen;  // there, unless it listens already
};

struct CoordinatorOptions {
  std::shared_ptr<const ModelParts> parts;
  ClusterSettings settings;
  int expert_replicas = 1;
  std::string listen;  // empty for no listener, unless the launcher needs one
  bool takes_remote_workers = false;
  std::string secret;

  // Of each attention worker: beside the server, and elsewhere.
  std::optional<uint64_t> local_cache_bytes, remote_cache_bytes;

  // The server's own workers, and what starts them.
  std::vector<std::string> launched;
  std::function<std::unique_ptr<Launcher>(const Entrances&)> make_launcher;
};

// Runs sequences on a cluster of workers. Returns once the launched ones have loaded their shares, and throws
// if one of them cannot.
std::unique_ptr<Runner> start_coordinator(CoordinatorOptions options);

}  // namespace cleave
