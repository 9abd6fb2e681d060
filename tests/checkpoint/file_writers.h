#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "checkpoint/gguf.h"

// Checkpoint files, byte by byte, so that a test can spoil any part of them.
namespace cleave {

using Shapes = std::map<std::string, std::vector<int64_t>>;

template <class Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

// Float32 values that count up from `next`, which is left after the last.
inline std::string counting_floats(const std::vector<int64_t>& shape, float& next) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  std::string bytes;
  for (int64_t i = 0; i < count; ++i) bytes += bytes_of(next++);
  return bytes;
}

inline std::string with_length(std::string_view text) { return bytes_of<uint64_t>(text.size()).append(text); }

struct RawTensor {
  std::string type;
  std::vector<int64_t> shape;
  std::string bytes;
};

using RawTensors = std::map<std::string, RawTensor>;

inline RawTensor blank(const std::string& type, const std::vector<int64_t>& shape) {
  int64_t bytes = type.ends_with("32") ? 4 : type.ends_with("16") ? 2 : 1;
  for (const int64_t size : shape) bytes *= size;
  return {type, shape, std::string(bytes, '\0')};
}

// Their values count up from 1, through the tensors in the order of their names.
inline RawTensors counting_tensors(const Shapes& shapes) {
  RawTensors tensors;
  float next = 1;
  for (const auto& [name, shape] : shapes) tensors[name] = {"F32", shape, counting_floats(shape, next)};
  return tensors;
}

inline std::string raw_safetensors_file(const RawTensors& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name, tensor.type,
                          fmt::join(tensor.shape, ","), data.size(), data.size() + tensor.bytes.size());
    data += tensor.bytes;
  }
  return with_length(header + "}") + data;
}

inline std::string safetensors_file(const Shapes& shapes) {
  return raw_safetensors_file(counting_tensors(shapes));
}

namespace gguf {

// A metadata value: the number of its type, then its bytes.
inline std::string value(uint32_t type, const std::string& bytes) { return bytes_of(type) + bytes; }
inline std::string u32(uint32_t number) { return value(4, bytes_of(number)); }
inline std::string f32(float number) { return value(6, bytes_of(number)); }
inline std::string flag(bool set) { return value(7, bytes_of(set)); }
inline std::string text(std::string_view string) { return value(8, with_length(string)); }
inline std::string list(uint32_t type, uint64_t count, const std::string& items) {
  return value(9, bytes_of(type) + bytes_of(count) + items);
}

struct Tensor {
  std::string name;
  std::vector<int64_t> shape;
  uint32_t type = 0;
  uint64_t offset = 0;
};

struct File {
  std::map<std::string, std::string> metadata;
  std::vector<Tensor> tensors;
  std::string data;
  uint32_t version = 3;
  size_t alignment = 32;

  // Their values count up from 1.
  File& add(const Shapes& shapes) {
    float next = 1;
    for (const auto& [name, shape] : shapes) {
      data.resize(round_up(data.size(), alignment));
      tensors.push_back({name, shape, 0, data.size()});
      data += counting_floats(shape, next);
    }
    return *this;
  }

  std::string bytes() const {
    std::string file =
        "GGUF" + bytes_of(version) + bytes_of<uint64_t>(tensors.size()) + bytes_of<uint64_t>(metadata.size());
    for (const auto& [key, encoded] : metadata) file += with_length(key) + encoded;
    for (const Tensor& tensor : tensors) {
      file += with_length(tensor.name) + bytes_of<uint32_t>(tensor.shape.size());
      for (size_t i = tensor.shape.size(); i-- > 0;) file += bytes_of(tensor.shape[i]);
      file += bytes_of(tensor.type) + bytes_of(tensor.offset);
    }
    file.resize(round_up(file.size(), alignment));
    return file + data;
  }
};

}  // namespace gguf

inline std::unique_ptr<Checkpoint> parse_gguf(const std::string& bytes) {
  Json metadata;
  TensorTable tensors = read_gguf(memory_source("x.gguf", bytes), metadata);
  return make_checkpoint(CheckpointFormat::gguf, "x.gguf", std::move(metadata), std::move(tensors));
}

}  // namespace cleave
