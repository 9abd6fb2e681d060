#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/byte_source.h"
#include "base/dtype.h"

namespace cleave {

inline constexpr size_t kMaxTensors = 1'000'000;
inline constexpr size_t kMaxNameBytes = 1024;

struct TensorEntry {
  std::shared_ptr<const ByteSource> source;
  uint64_t offset = 0;
  uint64_t bytes = 0;
  std::string type_name;
  std::optional<DType> dtype;  // absent for a type that we cannot read
  std::vector<int64_t> shape;  // outermost first
};

using TensorTable = std::map<std::string, TensorEntry, std::less<>>;

std::optional<DType> dtype_named(std::string_view name);

// Throws if the type cannot be read.
DType readable_dtype(const std::string& name, const TensorEntry& tensor);

// The bytes that the tensor's type and shape call for. Throws if no tensor can have them.
uint64_t bytes_for_shape(const std::string& name, const TensorEntry& tensor);

// Throws unless the tensors of one file lie inside it and apart from each other.
void check_extents(const TensorTable& file_tensors);

// Throws if a name is in both.
void merge_tensors(TensorTable& all, TensorTable file_tensors);

}  // namespace cleave
