#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/tensor_table.h"

namespace cleave {

// The format's own limit.
inline constexpr uint64_t kMaxSafetensorsHeaderBytes = 100'000'000;

TensorTable read_safetensors(const std::shared_ptr<const ByteSource>& file);

bool holds_safetensors(const std::filesystem::path& folder);

// From model.safetensors, or else the files that its index names, or else all that the folder has.
TensorTable read_safetensors_folder(const std::filesystem::path& folder);

}  // namespace cleave
