#pragma once

#include <cstdint>
#include <filesystem>

namespace cleave {

// Physical cores that this process may use: its affinity, capped by its cgroup's CPU quota.
int usable_cores(const std::filesystem::path& root = "/");

// Bytes that this process can still take: what the system has available, capped by its cgroup's limit.
uint64_t available_memory(const std::filesystem::path& root = "/");

}  // namespace cleave
