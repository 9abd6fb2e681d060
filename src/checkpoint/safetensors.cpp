#include "checkpoint/safetensors.h"

#include <limits>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "checkpoint/model_files.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

std::string read_header(const ByteSource& file) {
  uint64_t size = 0;
  file.read(0, std::as_writable_bytes(std::span(&size, 1)));
  if (size > kMaxSafetensorsHeaderBytes) {
    fail("{}: not a safetensors file: its header claims {} bytes, and the limit is {}", file.name(), size,
         kMaxSafetensorsHeaderBytes);
  }
  if (size > file.size() - sizeof size) fail("{}: the file is truncated inside its header", file.name());
  std::string header(size, '\0');
  file.read(sizeof size, std::as_writable_bytes(std::span(header)));
  return header;
}

std::optional<std::vector<int64_t>> list_of_sizes(const Json& description, const char* key) {
  const auto list = description.find(key);
  if (list == description.end() || !list->is_array()) return std::nullopt;
  std::vector<int64_t> sizes;
  for (const Json& size : *list) {
    if (!size.is_number_unsigned() || size.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
      return std::nullopt;
    }
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

TensorEntry read_entry(const std::shared_ptr<const ByteSource>& file, uint64_t data_start,
                       const std::string& name, const Json& description) {
  constexpr size_t kMaxRank = 16;
  constexpr size_t kMaxTypeNameBytes = 32;
  const auto type = description.find("dtype");
  const auto shape = list_of_sizes(description, "shape");
  const auto range = list_of_sizes(description, "data_offsets");
  if (type == description.end() || !type->is_string()) fail("{}: tensor {} has no dtype", file->name(), name);
  if (!shape || shape->size() > kMaxRank) fail("{}: tensor {} has no valid shape", file->name(), name);
  if (!range || range->size() != 2 || range->front() > range->back()) {
    fail("{}: tensor {} has no valid data_offsets", file->name(), name);
  }

  TensorEntry tensor{.source = file,
                     .offset = data_start + range->front(),
                     .bytes = static_cast<uint64_t>(range->back() - range->front()),
                     .type_name = type->get<std::string>().substr(0, kMaxTypeNameBytes),
                     .shape = *shape};
  // Another type is refused only when its tensor is wanted: the configuration usually names the cause better.
  tensor.dtype = dtype_named(tensor.type_name);
  if (tensor.dtype && bytes_for_shape(name, tensor) != tensor.bytes) {
    fail("{}: tensor {} has {} bytes, but its shape and type call for {}", file->name(), name, tensor.bytes,
         bytes_for_shape(name, tensor));
  }
  return tensor;
}

TensorTable read_shards(const std::set<fs::path>& shards) {
  TensorTable tensors;
  for (const fs::path& shard : shards) merge_tensors(tensors, read_safetensors(open_model_file(shard)));
  return tensors;
}

TensorTable read_indexed(const fs::path& folder) {
  const std::string index_name = (folder / kIndexFile).string();
  const Json index = read_json_object(index_name);
  std::set<fs::path> shards;
  for (const fs::path& file : indexed_shards(index, index_name)) shards.insert(folder / file);
  TensorTable tensors = read_shards(shards);
  for (const auto& [name, home] : index["weight_map"].get_ref<const Json::object_t&>()) {
    if (!tensors.contains(name)) {
      fail("{}: tensor {:.200} is missing, though {} places it here",
           (folder / home.get<std::string>()).string(), name, kIndexFile);
    }
  }
  return tensors;
}

}  // namespace

TensorTable read_safetensors(const std::shared_ptr<const ByteSource>& file) {
  const std::string text = read_header(*file);
  const uint64_t data_start = sizeof(uint64_t) + text.size();
  const Json header = parse_json_object(text, file->name());
  if (header.size() > kMaxTensors)
    fail("{}: it has more than the limit of {} tensors", file->name(), kMaxTensors);

  TensorTable tensors;
  uint64_t end = data_start;
  for (const auto& [name, description] : header.get_ref<const Json::object_t&>()) {
    if (name == "__metadata__") continue;
    if (name.size() > kMaxNameBytes) {
      fail("{}: a tensor's name is longer than the limit of {} bytes", file->name(), kMaxNameBytes);
    }
    end += tensors.emplace(name, read_entry(file, data_start, name, description)).first->second.bytes;
  }
  check_extents(tensors);
  // The format allows no gaps, so stray bytes mean damage, such as a download resumed at the wrong place.
  if (end != file->size()) fail("{}: {} of its bytes belong to no tensor", file->name(), file->size() - end);
  return tensors;
}

std::set<fs::path> indexed_shards(const Json& index, const std::string& index_name) {
  const auto weight_map = index.find("weight_map");
  if (weight_map == index.end() || !weight_map->is_object()) fail("{}: it has no weight_map", index_name);

  std::set<fs::path> shards;
  for (const auto& [name, home] : weight_map->get_ref<const Json::object_t&>()) {
    const fs::path file = home.is_string() ? fs::path(home.get<std::string>()).lexically_normal() : "";
    if (file.empty() || file.is_absolute() || *file.begin() == "..") {
      fail("{}: tensor {:.200} must be mapped to a file inside the folder", index_name, name);
    }
    shards.insert(file);
    if (shards.size() > kMaxShards) fail("{}: a model may have at most {} files", index_name, kMaxShards);
  }
  return shards;
}

bool holds_safetensors(const fs::path& folder) {
  return is_listed(folder / kIndexFile) || !files_with_extension(folder, ".safetensors").empty();
}

TensorTable read_safetensors_folder(const fs::path& folder) {
  if (is_listed(folder / kSingleFile)) return read_shards({folder / kSingleFile});
  if (is_listed(folder / kIndexFile)) return read_indexed(folder);
  std::set<fs::path> shards;
  for (const fs::path& file : files_with_extension(folder, ".safetensors")) {
    if (shards.contains(file)) continue;
    for (const fs::path& shard : shard_set(file)) shards.insert(shard);
  }
  return read_shards(shards);
}

}  // namespace cleave
