#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string>

#include "base/json.h"
#include "checkpoint/tensor_table.h"

namespace cleave {

inline constexpr const char* kSingleFile = "model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";

// The format's own limit.
inline constexpr uint64_t kMaxSafetensorsHeaderBytes = 100'000'000;

TensorTable read_safetensors(const std::shared_ptr<const ByteSource>& file);

// The files that an index names, relative to its folder. Errors name `index_name`.
std::set<std::filesystem::path> indexed_shards(const Json& index, const std::string& index_name);

bool holds_safetensors(const std::filesystem::path& folder);

// From model.safetensors, or else the files that its index names, or else all that the folder has.
TensorTable read_safetensors_folder(const std::filesystem::path& folder);

}  // namespace cleave
