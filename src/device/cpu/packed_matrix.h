#pragma once

#include <memory>
#include <span>

#include "base/elastic_memory.h"
#include "device/cpu/packed_form.h"
#include "device/device.h"

namespace cleave::cpu {

// A matrix in the layout of packed_form.h, with exactly the values that were stored.
class PackedMatrix final : public Matrix {
 public:
  explicit PackedMatrix(const StoredTensor& stored);
  ~PackedMatrix() override;

  static const PackedMatrix& of(const Matrix& matrix) { return static_cast<const PackedMatrix&>(matrix); }

  // Reads and packs them into one range of memory, so that small matrices share huge pages.
  static void load(std::span<Matrix* const> matrices, ThreadPool& pool, PageSize pages = PageSize::huge);

  int panels() const { return ceil_div(rows, kPanelRows); }
  size_t panel_bytes() const { return panel_bytes_; }
  const std::byte* panel(int index) const { return memory_->data() + offset_ + index * panel_bytes_; }

  // Null unless the packed columns are in another order than the input's.
  const std::vector<int32_t>* column_order() const { return stored_.column_order.get(); }

  void unpack_row(int row, float* out) const;

 private:
  void read_panel(int index, Scratch& scratch);

  StoredTensor stored_;
  size_t panel_bytes_;
  std::shared_ptr<ElasticMemory> memory_;
  size_t offset_ = 0;
};

}  // namespace cleave::cpu
