#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "base/json.h"
#include "base/stored_tensor.h"
#include "checkpoint/tensor_table.h"
#include "plan/model_spec.h"

namespace cleave {

enum class CheckpointFormat : uint8_t { safetensors, gguf };

// A model's files, opened and checked. Every failure is an Error that names the file and the cause.
class Checkpoint {
 public:
  virtual ~Checkpoint() = default;

  virtual CheckpointFormat format() const = 0;

  // The folder, or the (first) GGUF file.
  virtual const std::filesystem::path& path() const = 0;

  // config.json (see read_model_config), or a GGUF file's metadata as one flat object, such as
  // {"tokenizer.ggml.model": "gpt2"}. A GGUF file's strings are its bytes, which need not be UTF-8.
  virtual const Json& metadata() const = 0;

  // The contents of a file in the folder, such as "tokenizer.json". A GGUF file has none.
  virtual std::optional<std::string> side_file(const std::string& name) const = 0;

  // Throws if the weight is missing or its tensor has another shape.
  virtual StoredTensor find(const Weight& weight) const = 0;

  // Of all the weights, as `find` gives them. Ask only once the model has been described.
  virtual uint64_t weight_bytes() const = 0;

  virtual const TensorTable& tensors() const = 0;
};

// `path` is a folder or a GGUF file.
std::unique_ptr<Checkpoint> open_checkpoint(const std::filesystem::path& path);

// From parts that are already read.
std::unique_ptr<Checkpoint> make_checkpoint(CheckpointFormat format, std::filesystem::path path,
                                            Json metadata, TensorTable tensors);

}  // namespace cleave
