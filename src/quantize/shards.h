#pragma once

#include <string>
#include <vector>

#include "quantize/output_folder.h"

namespace cleave::quantize {

struct OutputTensor {
  std::string name;
  std::string type_name;  // as safetensors has it
  std::vector<int64_t> shape;
  uint64_t bytes = 0;

  // Set by start_shards.
  const OutputFolder::File* file = nullptr;
  uint64_t offset = 0;

  void write(uint64_t at, std::span<const std::byte> part) const { file->write(offset + at, part); }
};

// A weight's tensors, which stay in one shard.
using TensorSet = std::vector<OutputTensor>;

// Gives every tensor its place, and writes the headers and the index. Only a set that is larger than
// `shard_bytes` makes a larger shard. Returns the bytes of the tensors.
uint64_t start_shards(const std::vector<TensorSet*>& sets, uint64_t shard_bytes, OutputFolder& folder);

}  // namespace cleave::quantize
