#include "device/cpu/packed_matrix.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/quant_block.h"
#include "device/cpu/work_split.h"

namespace cleave::cpu {
namespace {

constexpr int kQuads = kBlockCols / 4;

// Bytes that one row keeps together in a panel of floats.
int float_unit_bytes(DType dtype) { return dtype == DType::F16 ? 2 : 4; }

size_t packed_panel_bytes(const StoredTensor& stored) {
  if (is_quantized(stored.dtype)) {
    return stored.cols / info(stored.dtype).block_values * quant_form(stored.dtype).run_bytes();
  }
  return kPanelRows * round_up<int64_t>(stored.row_bytes(), float_unit_bytes(stored.dtype));
}

template <int Unit>
void pack_floats(const std::byte* stored, int rows, int64_t row_bytes, std::byte* panel) {
  const int64_t whole = row_bytes / Unit * Unit;
  for (int64_t at = 0; at < whole; at += Unit) {
    for (int row = 0; row < rows; ++row) {
      std::memcpy(panel + at * kPanelRows + row * Unit, stored + row * row_bytes + at, Unit);
    }
  }
  for (int row = 0; row < rows; ++row) {
    std::copy_n(stored + row * row_bytes + whole, row_bytes - whole, panel + whole * kPanelRows + row * Unit);
  }
}

// `lane` is this row's place in the first slice.
void pack_codes(const uint8_t* codes, int bits, std::byte* lane) {
  std::array<uint32_t, kQuads> quads{};
  std::memcpy(quads.data(), codes, kBlockCols);
  const auto put = [&](int slice, uint32_t word) { std::memcpy(lane + slice * kSliceBytes, &word, 4); };
  if (bits == 8) {
    for (int q = 0; q < kQuads; ++q) put(q, quads[q]);
    return;
  }
  for (int j = 0; j < 4; ++j) put(j, (quads[2 * j] & 0x0f0f0f0f) | (quads[2 * j + 1] & 0x0f0f0f0f) << 4);
  const int high_bits = bits - 4;
  for (int slice = 0, q = 0; slice < high_bits; ++slice) {
    uint32_t word = 0;
    for (int shift = 0; shift < 8; shift += high_bits) word |= (quads[q++] >> 4 & 0x0f0f0f0f) << shift;
    put(4 + slice, word);
  }
}

int unpack_code(const std::byte* lane, int bits, int column) {
  const int quad = column / 4;
  const auto get = [&](int slice) { return std::to_integer<int>(lane[slice * kSliceBytes + column % 4]); };
  if (bits == 8) return get(quad);
  const int low = get(quad / 2) >> (quad % 2 * 4) & 15;
  const int high_bits = bits - 4;
  if (high_bits == 0) return low;
  return low | (get(4 + quad * high_bits / 8) >> (quad * high_bits % 8) & ((1 << high_bits) - 1)) << 4;
}

void pack_run(const QuantBlock& block, const QuantForm& form, int row, std::byte* run) {
  std::memcpy(run + 2 * row, &block.scale_f16, 2);
  if (form.has_offset) std::memcpy(run + kFactorBytes + 2 * row, &block.offset_f16, 2);
  std::byte* at = run + form.header_bytes();
  for (int b = 0; b < form.blocks; ++b, at += form.block_bytes()) {
    if (form.blocks > 1) {
      at[row] = static_cast<std::byte>(block.group_scales[b * form.groups]);
      at[kPanelRows + row] =
          static_cast<std::byte>(form.has_offset ? block.group_offsets[b] : block.group_scales[2 * b + 1]);
    }
    pack_codes(&block.codes[b * kBlockCols], form.bits, at + form.factor_bytes() + 4 * row);
  }
}

void unpack_run(const std::byte* run, const QuantForm& form, int row, float* out) {
  const auto half = [&](int offset) {
    uint16_t bits = 0;
    std::memcpy(&bits, run + offset + 2 * row, 2);
    return from_f16(bits);
  };
  const float scale = half(0);
  const float offset = form.has_offset ? half(kFactorBytes) : 0;
  const int zero = form.has_offset ? 0 : 1 << (form.bits - 1);
  const std::byte* at = run + form.header_bytes();
  for (int b = 0; b < form.blocks; ++b, at += form.block_bytes()) {
    const auto factor = [&](int which) {
      return form.blocks > 1 ? static_cast<float>(static_cast<int8_t>(at[which * kPanelRows + row])) : 1.0F;
    };
    for (int i = 0; i < kBlockCols; ++i) {
      const int code = unpack_code(at + form.factor_bytes() + 4 * row, form.bits, i);
      *out++ =
          scale * factor(i * form.groups / kBlockCols) * static_cast<float>(code - zero) + offset * factor(1);
    }
  }
}

}  // namespace

PackedMatrix::PackedMatrix(const StoredTensor& stored)
    : Matrix(stored), stored_(stored), panel_bytes_(packed_panel_bytes(stored)) {}

PackedMatrix::~PackedMatrix() {
  if (memory_) memory_->retire(offset_, panels() * panel_bytes_);
}

void PackedMatrix::load(std::span<Matrix* const> matrices, ThreadPool& pool) {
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
  const auto memory = std::make_shared<ElasticMemory>(bytes);
  for (size_t i = 0; i < matrices.size(); ++i) matrix(i).memory_ = memory;

  std::vector<Scratch> scratch(pool.size());
  work.divide(8 * pool.size());
  work.run(pool, [&](const Piece& piece, int thread) {
    for (int p = piece.first; p < piece.end; ++p) matrix(piece.job).pack_panel(p, scratch[thread]);
  });
  for (size_t i = 0; i < matrices.size(); ++i) matrix(i).stored_.source.reset();
}

// Padding is never written: fresh memory is zero.
void PackedMatrix::pack_panel(int index, Scratch& scratch) {
  const int count = std::min(kPanelRows, rows - index * kPanelRows);
  const int64_t row_bytes = stored_.row_bytes();
  std::byte* stored = scratch.bytes(count * row_bytes);
  stored_.read_rows(index * kPanelRows, count, stored);
  std::byte* out = memory_->data() + offset_ + index * panel_bytes_;
  if (!is_quantized(dtype)) {
    (float_unit_bytes(dtype) == 2 ? pack_floats<2> : pack_floats<4>)(stored, count, row_bytes, out);
    return;
  }
  const QuantForm form = quant_form(dtype);
  QuantBlock block;
  for (int64_t at = 0; at < row_bytes; at += info(dtype).block_bytes, out += form.run_bytes()) {
    for (int row = 0; row < count; ++row) {
      split_block(dtype, stored + row * row_bytes + at, block);
      pack_run(block, form, row, out);
    }
  }
}

void PackedMatrix::unpack_row(int row, float* out) const {
  const std::byte* at = panel(row / kPanelRows);
  const int lane = row % kPanelRows;
  if (is_quantized(dtype)) {
    const QuantForm form = quant_form(dtype);
    for (int col = 0; col < cols; col += info(dtype).block_values, at += form.run_bytes()) {
      unpack_run(at, form, lane, out + col);
    }
    return;
  }
  const int unit = float_unit_bytes(dtype);
  const int unit_values = unit / info(dtype).block_bytes;
  for (int col = 0; col < cols; col += unit_values, at += unit * kPanelRows) {
    decode(dtype, at + lane * unit, std::min(unit_values, cols - col), out + col);
  }
}

}  // namespace cleave::cpu
