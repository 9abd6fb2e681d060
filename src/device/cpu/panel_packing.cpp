#include "device/cpu/panel_packing.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/numbers.h"
#include "base/quant_block.h"

namespace cleave::cpu {
namespace {

// Bytes that one row keeps together in a panel of floats.
int float_unit_bytes(DType dtype) { return dtype == DType::F16 ? 2 : 4; }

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

using Quads = std::array<uint32_t, kBlockQuads>;

constexpr uint32_t plane_mask(int width) { return 0x01010101U * ((1U << width) - 1); }

// Bits [lowest, lowest + Width) of each code. `lane` is this row's place in the block's first slice.
template <int Width>
void pack_plane(const Quads& quads, int lowest, std::byte* lane) {
  for (int slice = 0, q = 0; slice < Width; ++slice) {
    uint32_t word = 0;
    for (int shift = 0; shift < 8; shift += Width)
      word |= (quads[q++] >> lowest & plane_mask(Width)) << shift;
    std::memcpy(lane + (lowest + slice) * kSliceBytes, &word, 4);
  }
}

void unpack_plane(const std::byte* lane, int lowest, int width, Quads& quads) {
  for (int q = 0; q < kBlockQuads && width > 0; ++q) {
    uint32_t word = 0;
    std::memcpy(&word, lane + (lowest + q * width / 8) * kSliceBytes, 4);
    quads[q] |= (word >> (q * width % 8) & plane_mask(width)) << lowest;
  }
}

// Puts byte i of each quad at fp8_byte(i), and back.
void swap_middle_bytes(Quads& quads) {
  for (uint32_t& quad : quads) quad = (quad & 0xff0000ff) | (quad >> 8 & 0xff00) | (quad & 0xff00) << 8;
}

// The two bytes of factors that a row has in block `b`.
std::array<uint8_t, 2> packed_factors(const QuantForm& form, const QuantBlock& block, int b) {
  if (form.groups() == 1) {
    return {block.factors[b], static_cast<uint8_t>(form.has_offset() ? block.offset_factors[b] : 0)};
  }
  const auto half = [&](int g) {
    return static_cast<uint8_t>(block.factors[g] | (form.has_offset() ? -block.offset_factors[g] << 4 : 0));
  };
  return {half(2 * b), half(2 * b + 1)};
}

void unpack_factors(const QuantForm& form, std::array<uint8_t, 2> bytes, int b, QuantBlock& block) {
  if (form.groups() == 1) {
    block.factors[b] = bytes[0];
    block.offset_factors[b] = static_cast<int8_t>(bytes[1]);
    return;
  }
  for (int g = 0; g < 2; ++g) {
    block.factors[2 * b + g] = form.has_offset() ? bytes[g] & 15 : bytes[g];
    block.offset_factors[2 * b + g] = static_cast<int8_t>(-(bytes[g] >> 4));
  }
}

bool has_e4m3_nan(const uint8_t* codes, int count) {
  uint8_t largest = 0;
  for (int i = 0; i < count; ++i) largest = std::max<uint8_t>(largest, codes[i] & 0x7f);
  return largest == 0x7f;
}

// A template, since loading a model is mostly this loop.
template <DType Type>
void pack_quantized(const std::byte* stored, int rows, int cols, std::byte* run) {
  static constexpr QuantForm kForm = quant_form(Type);
  const int64_t row_bytes = stored_bytes(Type, cols);
  QuantBlock block;
  for (int first = 0; first < cols; first += info(Type).block_values) {
    const int blocks = std::min(kForm.blocks, ceil_div(cols - first, kBlockCols));
    for (int row = 0; row < rows; ++row) {
      split_block(Type, stored + row * row_bytes, block);
      if (kForm.factor == FactorKind::e4m3) {
        block.scale_bits = std::bit_cast<uint32_t>(std::bit_cast<float>(block.scale_bits) / block.divisor);
      }
      // The kernels read these codes as large numbers, so the scale stands in for them.
      if ((kForm.codes == CodeKind::e4m3 && has_e4m3_nan(block.codes.data(), info(Type).block_values)) ||
          (kForm.factor == FactorKind::e4m3 &&
           has_e4m3_nan(block.factors.data(), kForm.blocks * kForm.groups()))) {
        block.scale_bits = ~0U;
      }
      std::memcpy(run + row * kForm.scale_bytes(), &block.scale_bits, kForm.scale_bytes());
      if (kForm.codes == CodeKind::zero_point) block.offset_f16 = to_f16(block.zero_point);
      if (kForm.has_offset())
        std::memcpy(run + kPanelRows * kForm.scale_bytes() + 2 * row, &block.offset_f16, 2);
      std::byte* at = run + kForm.header_bytes();
      for (int b = 0; b < blocks; ++b, at += kForm.block_bytes()) {
        if (kForm.factor != FactorKind::none) {
          const auto [one, other] = packed_factors(kForm, block, b);
          at[row] = std::byte{one};
          at[kPanelRows + row] = std::byte{other};
        }
        Quads quads;
        std::memcpy(quads.data(), &block.codes[b * kBlockCols], kBlockCols);
        if (kForm.codes == CodeKind::e4m3) swap_middle_bytes(quads);
        std::byte* lane = at + kForm.factor_bytes() + 4 * row;
        pack_plane<kForm.low_bits()>(quads, 0, lane);
        pack_plane<kForm.high_bits()>(quads, kForm.low_bits(), lane);
      }
    }
    stored += info(Type).block_bytes;
    run += kForm.run_bytes();
  }
}

void unpack_run(const QuantForm& form, const std::byte* run, int row, int values, float* out) {
  QuantBlock block{};
  std::memcpy(&block.scale_bits, run + row * form.scale_bytes(), form.scale_bytes());
  if (form.has_offset()) std::memcpy(&block.offset_f16, run + kPanelRows * form.scale_bytes() + 2 * row, 2);
  if (form.codes == CodeKind::zero_point) block.zero_point = static_cast<uint8_t>(from_f16(block.offset_f16));
  const std::byte* at = run + form.header_bytes();
  for (int b = 0; b * kBlockCols < values; ++b, at += form.block_bytes()) {
    if (form.factor != FactorKind::none) {
      unpack_factors(form,
                     {std::to_integer<uint8_t>(at[row]), std::to_integer<uint8_t>(at[kPanelRows + row])}, b,
                     block);
    }
    Quads quads{};
    const std::byte* lane = at + form.factor_bytes() + 4 * row;
    unpack_plane(lane, 0, form.low_bits(), quads);
    unpack_plane(lane, form.low_bits(), form.high_bits(), quads);
    if (form.codes == CodeKind::e4m3) swap_middle_bytes(quads);
    std::memcpy(&block.codes[b * kBlockCols], quads.data(), kBlockCols);
  }
  decode_block(form, block, values, out);
}

template <DType Type>
void pack(const std::byte* stored, int rows, int cols, std::byte* panel) {
  if constexpr (is_quantized(Type)) {
    pack_quantized<Type>(stored, rows, cols, panel);
  } else {
    pack_floats<Type == DType::F16 ? 2 : 4>(stored, rows, stored_bytes(Type, cols), panel);
  }
}

template <size_t... Index>
constexpr auto packers(std::index_sequence<Index...> /*types*/) {
  return std::array{pack<static_cast<DType>(Index)>...};
}

}  // namespace

size_t packed_panel_bytes(DType dtype, int cols) {
  if (!is_quantized(dtype)) {
    return kPanelRows * round_up<int64_t>(stored_bytes(dtype, cols), float_unit_bytes(dtype));
  }
  const QuantForm form = quant_form(dtype);
  const size_t blocks = ceil_div(cols, kBlockCols);
  return ceil_div<size_t>(blocks, form.blocks) * form.header_bytes() + blocks * form.block_bytes();
}

void pack_panel(DType dtype, const std::byte* stored, int rows, int cols, std::byte* panel) {
  static constexpr auto kPackers = packers(std::make_index_sequence<kDTypes.size()>());
  kPackers[static_cast<size_t>(dtype)](stored, rows, cols, panel);
}

void unpack_panel_row(DType dtype, const std::byte* panel, int row, int cols, float* out) {
  if (is_quantized(dtype)) {
    const QuantForm form = quant_form(dtype);
    for (int col = 0; col < cols; col += info(dtype).block_values, panel += form.run_bytes()) {
      unpack_run(form, panel, row, std::min(info(dtype).block_values, cols - col), out + col);
    }
    return;
  }
  const int unit = float_unit_bytes(dtype);
  const int unit_values = unit / info(dtype).block_bytes;
  for (int col = 0; col < cols; col += unit_values, panel += unit * kPanelRows) {
    decode(dtype, panel + row * unit, std::min(unit_values, cols - col), out + col);
  }
}

}  // namespace cleave::cpu
