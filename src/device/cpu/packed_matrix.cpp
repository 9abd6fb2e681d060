#include "device/cpu/packed_matrix.h"

#include <algorithm>

#include "device/cpu/panel_packing.h"
#include "device/cpu/work_split.h"

namespace cleave::cpu {

PackedMatrix::PackedMatrix(const StoredTensor& stored)
    : Matrix(stored), stored_(stored), panel_bytes_(packed_panel_bytes(dtype, cols)) {}

PackedMatrix::~PackedMatrix() {
  if (!memory_) return;
  Share share{0, offset_};
  const auto retire_until = [&](int end) {
    memory_->retire(share.offset, (end - share.first_panel) * panel_bytes_);
  };
  for (const Share& next : later_shares_) {
    retire_until(next.first_panel);
    share = next;
  }
  retire_until(panels());
}

// Puts the node's panels at `offset`, and returns their bytes.
size_t PackedMatrix::take_share(const NodePlacement& placement, int node, size_t offset) {
  const int first = placement.share_start(panels(), node);
  if (node == 0) {
    offset_ = offset;
  } else {
    later_shares_.push_back({first, offset});
  }
  return (placement.share_start(panels(), node + 1) - first) * panel_bytes_;
}

void PackedMatrix::load(std::span<Matrix* const> matrices, ThreadPool& pool, PageSize pages) {
  const auto matrix = [&](size_t index) -> PackedMatrix& {
    return static_cast<PackedMatrix&>(*matrices[index]);
  };
  const NodePlacement& placement = pool.placement();
  std::vector<size_t> node_starts{0};
  for (int node = 0; node < placement.nodes(); ++node) {
    size_t end = node_starts.back();
    for (size_t i = 0; i < matrices.size(); ++i) end += matrix(i).take_share(placement, node, end);
    node_starts.push_back(node + 1 < placement.nodes() ? round_up(end, kHugePageBytes) : end);
  }
  const auto memory = std::make_shared<ElasticMemory>(node_starts.back(), pages);
  for (int node = 0; node < placement.nodes(); ++node)
    placement.prefer({memory->data() + node_starts[node], memory->data() + node_starts[node + 1]}, node);

  WorkSplit work;
  for (size_t i = 0; i < matrices.size(); ++i) {
    matrix(i).memory_ = memory;
    work.add(matrix(i).panels(), static_cast<int64_t>(matrix(i).panel_bytes_));
  }
  std::vector<Scratch> scratch(pool.size());
  // Where the system takes no preference, a page lies near the thread that writes it first.
  work.divide_by_node(8 * pool.size(), placement);
  work.run(pool, [&](const Piece& piece, int thread) {
    for (int p = piece.first; p < piece.end; ++p) matrix(piece.job).read_panel(p, scratch[thread]);
  });
  // The thread that loads goes on to start others, which would inherit its node.
  placement.unbind_thread();
  for (size_t i = 0; i < matrices.size(); ++i) matrix(i).stored_.source.reset();
}

void PackedMatrix::read_panel(int index, Scratch& scratch) {
  const int count = std::min(kPanelRows, rows - index * kPanelRows);
  std::byte* stored = scratch.bytes(count * stored_.row_bytes());
  stored_.read_rows(index * kPanelRows, count, stored);
  pack_panel(dtype, stored, count, cols, memory_->data() + offset(index));
}

void PackedMatrix::unpack_row(int row, float* out) const {
  unpack_panel_row(dtype, panel(row / kPanelRows), row % kPanelRows, cols, out);
  stored_.restore_column_order(out);
}

}  // namespace cleave::cpu
