#pragma once

#include <map>
#include <string>
#include <utility>

#include "base/error.h"
#include "checkpoint/checkpoint.h"

namespace cleave {

using Files = std::map<std::string, std::string>;

// A checkpoint with no weights: a folder of `files`, or a GGUF file of `metadata`, which must outlive it.
class TextCheckpoint final : public Checkpoint {
 public:
  explicit TextCheckpoint(Files files) : files_(std::move(files)) {}
  explicit TextCheckpoint(const Json* metadata) : metadata_(metadata) {}

  CheckpointFormat format() const override {
    return metadata_ != nullptr ? CheckpointFormat::gguf : CheckpointFormat::safetensors;
  }
  const std::filesystem::path& path() const override { return path_; }
  const Json& metadata() const override { return *metadata_; }
  StoredTensor find(const Weight& /*weight*/) const override { fail("no weights"); }
  const TensorTable& tensors() const override { fail("no weights"); }
  uint64_t weight_bytes() const override { return 0; }

  std::optional<std::string> side_file(const std::string& name) const override {
    return files_.contains(name) ? std::optional(files_.at(name)) : std::nullopt;
  }

 private:
  std::filesystem::path path_ = "model";
  Files files_;
  const Json* metadata_ = nullptr;
};

}  // namespace cleave
