#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "base/stored_tensor.h"
#include "checkpoint/quantization.h"
#include "checkpoint/tensor_table.h"
#include "plan/model_spec.h"

namespace cleave {

// Finds the weights that a safetensors checkpoint keeps as codes and scales. Any thread may call it.
class QuantizedWeights {
 public:
  // `tensors` must outlive it.
  QuantizedWeights(const TensorTable& tensors, std::optional<Quantization> quantization)
      : tensors_(tensors), quantization_(std::move(quantization)) {}

  // None if the weight is an ordinary tensor. Throws unless its tensors are exactly those of one of the
  // configuration's formats.
  std::optional<StoredTensor> find(const Weight& weight, const WeightPlace& place) const;

  // Of all the tensors, with the quantized ones as they are once gathered. It trusts their shapes, so
  // each that is needed must have been found first.
  uint64_t total_bytes() const;

 private:
  using ColumnOrder = std::shared_ptr<const std::vector<int32_t>>;

  struct ByContents {
    bool operator()(const ColumnOrder& a, const ColumnOrder& b) const { return *a < *b; }
  };

  // What only the contents of a matrix's tensors can tell.
  struct Findings {
    DType dtype;
    ColumnOrder column_order;
  };

  const TensorTable& tensors_;
  std::optional<Quantization> quantization_;
  mutable std::mutex mutex_;
  mutable std::map<std::pair<std::string, int64_t>, Findings> findings_;  // by tensor and expert
  // Matrices that take the same input have the same order.
  mutable std::set<ColumnOrder, ByContents> orders_;
};

}  // namespace cleave
