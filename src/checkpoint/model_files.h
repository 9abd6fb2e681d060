#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/byte_source.h"
#include "base/json.h"

namespace cleave {

inline constexpr int kMaxShards = 4096;
inline constexpr uint64_t kMaxSideFileBytes = uint64_t{256} << 20;

// True also of a link whose target is gone, so that opening it reports the fault.
bool is_listed(const std::filesystem::path& path);

// Sorted. Hidden files, such as the "._" ones that macOS leaves, are left out.
std::vector<std::filesystem::path> files_with_extension(const std::filesystem::path& folder,
                                                        std::string_view extension);

// Whether a GGUF file's name marks it as a vision projector, which is not a model.
bool is_projector(const std::string& name);

// Like open_file, but says so if Git left a pointer in the file's place.
std::shared_ptr<const ByteSource> open_model_file(const std::filesystem::path& path);

std::string read_side_file(const std::filesystem::path& path);

// Errors name `file`.
Json parse_json_object(std::string_view text, const std::string& file);

Json read_json_object(const std::filesystem::path& path);

// The pieces of a path such as "model-00002-of-00003.gguf".
struct ShardName {
  std::string prefix;  // with the folder
  int number = 0;
  int count = 0;
};

std::optional<ShardName> parse_shard_name(const std::filesystem::path& path);

// For a shard's name, every file of its set in order. Otherwise just `path`.
std::vector<std::filesystem::path> shard_set(const std::filesystem::path& path);

}  // namespace cleave
