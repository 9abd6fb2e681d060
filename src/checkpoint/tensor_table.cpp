#include "checkpoint/tensor_table.h"

#include <algorithm>
#include <tuple>

#include "base/error.h"

namespace cleave {

std::optional<DType> dtype_named(std::string_view name) {
  for (const DTypeInfo& type : kDTypes) {
    if (type.name == name && !is_gathered(type.dtype)) return type.dtype;
  }
  return std::nullopt;
}

DType readable_dtype(const std::string& name, const TensorEntry& tensor) {
  if (tensor.dtype) return *tensor.dtype;
  std::string readable;
  for (const DTypeInfo& type : kDTypes) {
    if (!is_gathered(type.dtype)) readable += fmt::format("{}{}", readable.empty() ? "" : ", ", type.name);
  }
  fail("{}: tensor {} has the unsupported type {}; the supported types are {}", tensor.source->name(), name,
       tensor.type_name, readable);
}

uint64_t bytes_for_shape(const std::string& name, const TensorEntry& tensor) {
  constexpr int64_t kMaxValues = int64_t{1} << 48;
  const DType dtype = readable_dtype(name, tensor);
  int64_t values = 1;
  for (const int64_t size : tensor.shape) {
    if (size < 0 || __builtin_mul_overflow(values, size, &values) || values > kMaxValues) {
      fail("{}: tensor {} has an impossible shape", tensor.source->name(), name);
    }
  }
  const int64_t row = tensor.shape.empty() ? 1 : tensor.shape.back();
  if (row % info(dtype).block_values != 0) {
    fail("{}: tensor {} has rows of {} values, but {} stores blocks of {}", tensor.source->name(), name, row,
         tensor.type_name, info(dtype).block_values);
  }
  return stored_bytes(dtype, values);
}

void check_extents(const TensorTable& file_tensors) {
  std::vector<const TensorTable::value_type*> in_order;
  in_order.reserve(file_tensors.size());
  for (const auto& named : file_tensors) in_order.push_back(&named);
  std::ranges::sort(in_order, {},
                    [](auto* named) { return std::tie(named->second.offset, named->second.bytes); });

  const std::string* previous = nullptr;
  uint64_t previous_end = 0;
  for (const auto* named : in_order) {
    const auto& [name, tensor] = *named;
    const uint64_t size = tensor.source->size();
    if (tensor.offset > size || tensor.bytes > size - tensor.offset) {
      fail("{}: the file is truncated: it ends after {} bytes, before the end of tensor {}",
           tensor.source->name(), size, name);
    }
    if (previous != nullptr && tensor.offset < previous_end) {
      fail("{}: tensors {} and {} overlap", tensor.source->name(), *previous, name);
    }
    previous = &name;
    previous_end = tensor.offset + tensor.bytes;
  }
}

void merge_tensors(TensorTable& all, TensorTable file_tensors) {
  all.merge(file_tensors);
  if (!file_tensors.empty()) {
    const auto& [name, tensor] = *file_tensors.begin();
    fail("{}: tensor {} is also in {}", tensor.source->name(), name, all.at(name).source->name());
  }
}

}  // namespace cleave
