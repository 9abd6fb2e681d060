#pragma once

#include <memory>
#include <vector>

#include "base/byte_source.h"
#include "base/dtype.h"

namespace cleave {

// A row-major matrix as a checkpoint stores it; a vector has one row. Nothing is read until asked for.
struct StoredTensor {
  std::shared_ptr<const ByteSource> source;
  uint64_t offset = 0;
  DType dtype = DType::F32;
  int64_t rows = 0;
  int64_t cols = 0;

  // If there is one, stored column i is the matrix's column (*column_order)[i]. A format that groups columns
  // by their importance is stored sorted by group.
  std::shared_ptr<const std::vector<int32_t>> column_order;

  int64_t row_bytes() const { return stored_bytes(dtype, cols); }
  int64_t bytes() const { return rows * row_bytes(); }

  void read_rows(int64_t first, int64_t count, std::byte* out) const {
    source->read(offset + first * row_bytes(), {out, static_cast<size_t>(count * row_bytes())});
  }

  void restore_column_order(float* row) const {
    if (!column_order) return;
    const std::vector<float> sorted(row, row + cols);
    for (int64_t i = 0; i < cols; ++i) row[(*column_order)[i]] = sorted[i];
  }

  // `stored` is a row as read_rows gives it.
  void decode_row(const std::byte* stored, float* out) const {
    decode(dtype, stored, cols, out);
    restore_column_order(out);
  }

  std::vector<float> read_floats() const {
    std::vector<std::byte> stored(bytes());
    read_rows(0, rows, stored.data());
    std::vector<float> values(rows * cols);
    for (int64_t row = 0; row < rows; ++row) decode_row(&stored[row * row_bytes()], &values[row * cols]);
    return values;
  }
};

}  // namespace cleave
