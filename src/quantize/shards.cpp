#include "quantize/shards.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/numbers.h"
#include "checkpoint/model_files.h"
#include "checkpoint/safetensors.h"

namespace cleave::quantize {
namespace {

using Shard = std::vector<OutputTensor*>;

// Without the search for an equal key, which would make a large model's index quadratic.
void append(Json& object, const std::string& key, Json value) {
  object.get_ref<Json::object_t&>().emplace_back(key, std::move(value));
}

void start_shard(Shard& shard, const OutputFolder::File& file) {
  // The format allows no gaps. In this order each tensor still starts at a multiple of its type's size.
  std::ranges::stable_sort(shard, std::greater(),
                           [](const OutputTensor* tensor) { return std::countr_zero(tensor->bytes | 8); });
  Json header = Json::object();
  header["__metadata__"]["format"] = "pt";
  uint64_t end = 0;
  for (OutputTensor* tensor : shard) {
    tensor->offset = std::exchange(end, end + tensor->bytes);
    append(header, tensor->name,
           {{"dtype", tensor->type_name}, {"shape", tensor->shape}, {"data_offsets", {tensor->offset, end}}});
  }
  std::string text = header.dump();
  text.resize(round_up(text.size(), size_t{8}), ' ');
  const uint64_t size = text.size();
  file.write(0, std::as_bytes(std::span(&size, 1)));
  file.write(sizeof size, std::as_bytes(std::span(text)));
  for (OutputTensor* tensor : shard) {
    tensor->file = &file;
    tensor->offset += sizeof size + size;
  }
}

}  // namespace

uint64_t start_shards(const std::vector<TensorSet*>& sets, uint64_t shard_bytes, OutputFolder& folder) {
  std::vector<Shard> shards;
  uint64_t total = 0;
  uint64_t in_last = 0;
  for (TensorSet* set : sets) {
    uint64_t bytes = 0;
    for (const OutputTensor& tensor : *set) bytes += tensor.bytes;
    if (shards.empty() || in_last + bytes > shard_bytes) {
      shards.emplace_back();
      in_last = 0;
    }
    for (OutputTensor& tensor : *set) shards.back().push_back(&tensor);
    in_last += bytes;
    total += bytes;
  }
  if (shards.size() > kMaxShards) {
    fail("that makes {} shards, and the limit is {}; raise --max-shard-size", shards.size(), kMaxShards);
  }

  Json files = Json::object();
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string name = shards.size() == 1
                                 ? kSingleFile
                                 : fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    start_shard(shards[i], folder.create(name));
    for (const OutputTensor* tensor : shards[i]) append(files, tensor->name, name);
  }
  if (shards.size() > 1) {
    Json index;
    index["metadata"]["total_size"] = total;
    index["weight_map"] = std::move(files);
    folder.add(kIndexFile, index.dump(2) + "\n");
  }
  folder.expect_bytes(total);
  return total;
}

}  // namespace cleave::quantize
