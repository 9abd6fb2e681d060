#include "base/host.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/hwloc_topology.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

// The number at `index` in a file of numbers; nothing for "max", -1 or a missing file.
std::optional<uint64_t> read_number(const fs::path& file, int index = 0) {
  std::ifstream in(file);
  int64_t value = -1;
  for (int i = 0; i <= index; ++i) {
    if (!(in >> value) || value < 0) return std::nullopt;
  }
  return value;
}

// The number after `key` in a file of "key number" lines.
std::optional<uint64_t> read_entry(const fs::path& file, const std::string& key) {
  std::ifstream in(file);
  for (std::string word; in >> word;) {
    if (uint64_t value = 0; word == key && in >> value) return value;
  }
  return std::nullopt;
}

// This process's cgroup folders and all their ancestors, since a limit on any of them binds it.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream in(root / "proc/self/cgroup");
  for (std::string id, controllers, group;
       std::getline(in, id, ':') && std::getline(in, controllers, ':') && std::getline(in, group);) {
    const bool unified = controllers.empty();
    if (!unified && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    fs::path folder = root / "sys/fs/cgroup" / (unified ? "" : controller);
    folders.push_back(folder);
    for (const fs::path& part : fs::path(group).relative_path()) folders.push_back(folder /= part);
  }
  return folders;
}

}  // namespace

int usable_cores(const fs::path& root) {
  const HwlocTopology topology;
  auto cores = static_cast<uint64_t>(topology.count_cores(topology.usable_cpus()));
  const auto cap = [&](std::optional<uint64_t> quota, std::optional<uint64_t> period) {
    // Rounded down: a throttled thread would hold up all the others at the next barrier.
    if (quota && period && *period > 0) cores = std::min(cores, *quota / *period);
  };
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    cap(read_number(folder / "cpu.max"), read_number(folder / "cpu.max", 1));
    cap(read_number(folder / "cpu.cfs_quota_us"), read_number(folder / "cpu.cfs_period_us"));
  }
  return std::max(1, static_cast<int>(cores));
}

uint64_t available_memory(const fs::path& root) {
  const auto kibibytes = read_entry(root / "proc/meminfo", "MemAvailable:");
  if (!kibibytes) fail("cannot read MemAvailable in /proc/meminfo");
  uint64_t available = *kibibytes * 1024;
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    // Cached files are given back under pressure, so only anonymous and shared memory count as used.
    const auto cap = [&](const char* limit_file, const char* anonymous, const char* shared) {
      const auto limit = read_number(folder / limit_file);
      if (!limit) return;
      const uint64_t used = read_entry(folder / "memory.stat", anonymous).value_or(0) +
                            read_entry(folder / "memory.stat", shared).value_or(0);
      available = std::min(available, *limit - std::min(*limit, used));
    };
    cap("memory.max", "anon", "shmem");
    cap("memory.high", "anon", "shmem");
    cap("memory.limit_in_bytes", "total_rss", "total_shmem");
  }
  return available;
}

}  // namespace cleave
