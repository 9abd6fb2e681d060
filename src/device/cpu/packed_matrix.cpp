#include "device/cpu/packed_matrix.h"

#include <algorithm>

#include "device/cpu/panel_packing.h"
#include "device/cpu/work_split.h"

namespace cleave::cpu {

PackedMatrix::PackedMatrix(const StoredTensor& stored)
    : Matrix(stored), stored_(stored), panel_bytes_(packed_panel_bytes(dtype, cols)) {}

PackedMatrix::~PackedMatrix() {
  if (memory_) memory_->retire(offset_, panels() * panel_bytes_);
}

void PackedMatrix::load(std::span<Matrix* const> matrices, ThreadPool& pool, PageSize pages) {
  const auto matrix = [&](size_t index) -> PackedMatrix& {
    return static_cast<PackedMatrix&>(*matrices[index]);
  };
  WorkSplit work;
  size_t bytes = 0;
  for (size_t i = 0; i < matrices.size(); ++i) {
    matrix(i).offset_ = bytes;
    bytes += matrix(i).panels() * matrix(i).panel_bytes_;
    work.add(matrix(i).panels(), static_cast<int64_t>(matrix(i).panel_bytes_));
  }
  const auto memory = std::make_shared<ElasticMemory>(bytes, pages);
  for (size_t i = 0; i < matrices.size(); ++i) matrix(i).memory_ = memory;

  std::vector<Scratch> scratch(pool.size());
  work.divide(8 * pool.size());
  work.run(pool, [&](const Piece& piece, int thread) {
    for (int p = piece.first; p < piece.end; ++p) matrix(piece.job).read_panel(p, scratch[thread]);
  });
  for (size_t i = 0; i < matrices.size(); ++i) matrix(i).stored_.source.reset();
}

void PackedMatrix::read_panel(int index, Scratch& scratch) {
  const int count = std::min(kPanelRows, rows - index * kPanelRows);
  std::byte* stored = scratch.bytes(count * stored_.row_bytes());
  stored_.read_rows(index * kPanelRows, count, stored);
  pack_panel(dtype, stored, count, cols, memory_->data() + offset_ + index * panel_bytes_);
}

void PackedMatrix::unpack_row(int row, float* out) const {
  unpack_panel_row(dtype, panel(row / kPanelRows), row % kPanelRows, cols, out);
  stored_.restore_column_order(out);
}

}  // namespace cleave::cpu
