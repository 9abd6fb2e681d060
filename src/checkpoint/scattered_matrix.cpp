#include "checkpoint/scattered_matrix.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/gathered_blocks.h"

namespace cleave {
namespace {

using Part = ScatteredMatrix::Part;
using Bytes = std::vector<uint8_t>;

constexpr uint8_t kMiddleCode = 8;
constexpr uint32_t kEachNibble = 0x11111111;

// Which four bits of an AWQ word each of its eight rows has.
constexpr std::array<int, 8> kAwqShifts{0, 16, 4, 20, 8, 24, 12, 28};

template <class Value>
Value load(const uint8_t* at) {
  Value value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

struct Range {
  int64_t first;
  int64_t count;
};

// The words, of eight rows each, that hold `rows`.
Range words_of(Range rows) { return {rows.first / 8, ceil_div<int64_t>(rows.first % 8 + rows.count, 8)}; }

// Some items of some lines, from a tensor that has `width` items in a line.
Bytes read_rectangle(const Part& part, int64_t item_bytes, int64_t width, Range lines, Range items) {
  Bytes bytes(lines.count * items.count * item_bytes);
  const int64_t reads = items.count == width ? 1 : lines.count;
  const size_t each = bytes.size() / reads;
  for (int64_t i = 0; i < reads; ++i) {
    part.file->read(part.offset + ((lines.first + i) * width + items.first) * item_bytes,
                    std::as_writable_bytes(std::span(bytes).subspan(i * each, each)));
  }
  return bytes;
}

Bytes read_lines(const Part& part, int64_t line_bytes, Range lines) {
  return read_rectangle(part, 1, line_bytes, lines, {0, line_bytes});
}

// Both transpositions go a slab at a time, so that they read and write whole cache lines.
constexpr int64_t kSlabColumns = 128;

// A line for each column, and in it a word for each eight rows.
Bytes read_awq_codes(const ScatteredMatrix& matrix, Range rows) {
  const int64_t stride = matrix.code_bytes_a_row();
  const Range words = words_of(rows);
  Bytes codes(8 * words.count * stride);
  for (int64_t first = 0; first < matrix.cols; first += kSlabColumns) {
    const int64_t count = std::min(kSlabColumns, matrix.cols - first);
    Bytes slab = read_rectangle(matrix.codes, 4, words_of({0, matrix.rows}).count, {first, count}, words);
    slab.resize(4 * words.count * round_up<int64_t>(count, 2));
    for (int64_t word = 0; word < words.count; ++word) {
      uint8_t* out = &codes[8 * word * stride + first / 2];
      for (int64_t col = 0; col < count; col += 2, ++out) {
        const auto even = load<uint32_t>(&slab[4 * (col * words.count + word)]);
        const auto odd = load<uint32_t>(&slab[4 * ((col + 1) * words.count + word)]);
        for (int row = 0; row < 8; ++row) {
          out[row * stride] = (even >> kAwqShifts[row] & 15) | (odd >> kAwqShifts[row] & 15) << 4;
        }
      }
    }
  }
  return codes;
}

// A line for each eight columns, and in it a word for each row.
Bytes read_gptq_codes(const ScatteredMatrix& matrix, Range rows) {
  const int64_t words = matrix.code_bytes_a_row() / 4;
  Bytes codes(4 * rows.count * words);
  for (int64_t first = 0; first < words; first += kSlabColumns / 8) {
    const int64_t count = std::min(kSlabColumns / 8, words - first);
    const Bytes slab = read_rectangle(matrix.codes, 4, matrix.rows, {first, count}, rows);
    for (int64_t row = 0; row < rows.count; ++row) {
      for (int64_t word = 0; word < count; ++word) {
        std::memcpy(&codes[4 * (row * words + first + word)], &slab[4 * (word * rows.count + row)], 4);
      }
    }
  }
  return codes;
}

uint8_t nibble(const uint8_t* bytes, int64_t index) { return bytes[index / 2] >> (index % 2 * 4) & 15; }

// Row by row. Four-bit codes are neighbours in a byte, the first in its low half.
Bytes read_codes(const ScatteredMatrix& matrix, Range rows) {
  const int64_t stride = matrix.code_bytes_a_row();
  Bytes codes = matrix.method == QuantMethod::awq ? read_awq_codes(matrix, rows)
                : matrix.is_transposed()          ? read_gptq_codes(matrix, rows)
                                                  : read_lines(matrix.codes, stride, rows);
  if (!matrix.column_order) return codes;
  Bytes sorted(stride);
  for (int64_t row = 0; row < rows.count; ++row) {
    std::ranges::fill(sorted, 0);
    for (int64_t i = 0; i < matrix.cols; ++i) {
      sorted[i / 2] |= nibble(&codes[row * stride], (*matrix.column_order)[i]) << (i % 2 * 4);
    }
    std::memcpy(&codes[row * stride], sorted.data(), stride);
  }
  return codes;
}

// Where a word of eight rows has this one's four bits.
int shift_of(const ScatteredMatrix& matrix, int64_t row) {
  const auto place = static_cast<int>(row % 8);
  return matrix.method == QuantMethod::awq ? kAwqShifts[place] : 4 * place;
}

// GPTQ's first version takes one from each, as one subtraction from the word.
uint32_t zero_point_word(const ScatteredMatrix& matrix, const uint8_t* at) {
  return load<uint32_t>(at) + (matrix.method == QuantMethod::gptq_v1 ? kEachNibble : 0);
}

// Row by row, a byte for each group. Every format packs those of eight rows into a word.
Bytes read_zero_points(const ScatteredMatrix& matrix, Range rows) {
  const int64_t groups = matrix.groups();
  Bytes zeros(matrix.format.codes == WeightCodes::int4 ? rows.count * groups : 0, kMiddleCode);
  if (!matrix.zero_points) return zeros;
  const Range words = words_of(rows);
  const bool transposed = matrix.is_transposed();
  const Bytes stored = transposed ? read_rectangle(*matrix.zero_points, 4, words_of({0, matrix.rows}).count,
                                                   {0, groups}, words)
                                  : read_lines(*matrix.zero_points, 4 * groups, words);
  for (int64_t row = 0; row < rows.count; ++row) {
    const int64_t word = (rows.first + row) / 8 - words.first;
    const int shift = shift_of(matrix, rows.first + row);
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t index = transposed ? group * words.count + word : word * groups + group;
      zeros[row * groups + group] = zero_point_word(matrix, &stored[4 * index]) >> shift & 15;
    }
  }
  return zeros;
}

float scale_value(ScaleType type, const uint8_t* at) {
  if (type == ScaleType::f32) return load<float>(at);
  if (type == ScaleType::e8m0) return std::ldexp(1.0F, *at - 127);
  return type == ScaleType::f16 ? from_f16(load<uint16_t>(at)) : from_bf16(load<uint16_t>(at));
}

// One row's share of what was read.
struct Row {
  const ScatteredMatrix& matrix;
  const uint8_t* codes;
  const uint8_t* scales;
  int64_t scale_stride;
  const uint8_t* zero_points;
  float global_scale;

  const uint8_t* scale_at(int col) const { return scales + col / matrix.format.tile_cols * scale_stride; }
  float scale(int col) const { return scale_value(matrix.scales.type, scale_at(col)); }

  template <size_t Count>
  std::array<uint8_t, Count> codes_from(int col) const {
    const int64_t a_byte = matrix.format.codes == WeightCodes::fp8 ? 1 : 2;
    std::array<uint8_t, Count> part{};
    if (const size_t left = ceil_div(matrix.cols - col, a_byte); left < Count) {
      std::memcpy(part.data(), codes + col / a_byte, left);
    } else {
      std::memcpy(part.data(), codes + col / a_byte, Count);
    }
    return part;
  }
};

// GGUF's blocks pair value i with value 16 + i.
template <class Scale>
struct [[gnu::packed]] GgufBlock {
  Scale scale;
  std::array<uint8_t, 16> codes;
};

template <class Scale>
GgufBlock<Scale> gguf_block(const Row& row, int col) {
  const auto neighbours = row.codes_from<16>(col);
  GgufBlock<Scale> block{load<Scale>(row.scale_at(col)), {}};
  for (size_t i = 0; i < 8; ++i) {
    block.codes[2 * i] = (neighbours[i] & 15) | neighbours[8 + i] << 4;
    block.codes[2 * i + 1] = neighbours[i] >> 4 | (neighbours[8 + i] & 0xf0);
  }
  return block;
}

Nvfp4Block nvfp4_block(const Row& row, int col) {
  const bool divides = row.matrix.method == QuantMethod::compressed_tensors;
  Nvfp4Block block{
      divides ? 1 : row.global_scale, divides ? row.global_scale : 1, {}, row.codes_from<128>(col)};
  for (int g = 0; g < 16 && col + 16 * g < row.matrix.cols; ++g)
    block.scales[g] = *row.scale_at(col + 16 * g);
  return block;
}

template <int Values>
Int4Block<Values> int4_block(const Row& row, int col) {
  return {row.scale(col), row.zero_points[col / row.matrix.format.tile_cols],
          row.codes_from<Values / 2>(col)};
}

Int4Bf16Block int4_bf16_block(const Row& row, int col) {
  return {load<uint16_t>(row.scale_at(col)), row.codes_from<16>(col)};
}

Fp8Block fp8_block(const Row& row, int col) { return {row.scale(col), row.codes_from<128>(col)}; }

Mxfp8Block mxfp8_block(const Row& row, int col) { return {*row.scale_at(col), row.codes_from<32>(col)}; }

template <auto MakeBlock>
void write_blocks(const Row& row, std::byte* out) {
  const int values = info(row.matrix.dtype).block_values;
  for (int col = 0; col < row.matrix.cols; col += values) {
    const auto block = MakeBlock(row, col);
    std::memcpy(out, &block, sizeof block);
    out += sizeof block;
  }
}

void write_row(const Row& row, std::byte* out) {
  switch (row.matrix.dtype) {
    case DType::Q4_0:
      return write_blocks<gguf_block<uint16_t>>(row, out);
    case DType::MXFP4:
      return write_blocks<gguf_block<uint8_t>>(row, out);
    case DType::NVFP4:
      return write_blocks<nvfp4_block>(row, out);
    case DType::INT4_BF16:
      return write_blocks<int4_bf16_block>(row, out);
    case DType::INT4_32:
      return write_blocks<int4_block<32>>(row, out);
    case DType::INT4_128:
      return write_blocks<int4_block<128>>(row, out);
    case DType::MXFP8:
      return write_blocks<mxfp8_block>(row, out);
    default:
      return write_blocks<fp8_block>(row, out);
  }
}

}  // namespace

void ScatteredMatrix::gather(int64_t first, int64_t count, std::byte* out) const {
  const Bytes row_codes = read_codes(*this, {first, count});
  const Bytes zeros = read_zero_points(*this, {first, count});
  const int64_t size = scale_bytes(scales.type);
  const int64_t first_tile = first / format.tile_rows;
  const Range tiles{first_tile, (first + count - 1) / format.tile_rows - first_tile + 1};
  const Bytes tile_scales = is_transposed() ? read_rectangle(scales, size, rows, {0, groups()}, tiles)
                                            : read_lines(scales, size * groups(), tiles);
  float global = 1;
  if (global_scale) {
    global = scale_value(global_scale->type,
                         read_lines(*global_scale, scale_bytes(global_scale->type), {0, 1}).data());
  }
  for (int64_t i = 0; i < count; ++i) {
    const int64_t tile = (first + i) / format.tile_rows - first_tile;
    write_row({.matrix = *this,
               .codes = &row_codes[i * code_bytes_a_row()],
               .scales = &tile_scales[size * tile * (is_transposed() ? 1 : groups())],
               .scale_stride = size * (is_transposed() ? tiles.count : 1),
               .zero_points = zeros.empty() ? nullptr : &zeros[i * groups()],
               .global_scale = global},
              out + i * stored_bytes(dtype, cols));
  }
}

bool ScatteredMatrix::is_centred() const {
  if (!zero_points) return true;
  constexpr int64_t kWordsAtOnce = 4096;
  const int64_t words = words_of({0, rows}).count;
  const int64_t all_words = words * groups();
  // The last rows may not fill their words.
  uint32_t last_mask = 0;
  for (int64_t row = 8 * (words - 1); row < rows; ++row) last_mask |= 15U << shift_of(*this, row);
  for (int64_t first = 0; first < all_words; first += kWordsAtOnce) {
    const int64_t count = std::min(kWordsAtOnce, all_words - first);
    const Bytes stored = read_lines(*zero_points, 4, {first, count});
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t difference = zero_point_word(*this, &stored[4 * i]) ^ kMiddleCode * kEachNibble;
      if (difference == 0) continue;
      const int64_t word = is_transposed() ? (first + i) % words : (first + i) / groups();
      if (word < words - 1 || (difference & last_mask) != 0) return false;
    }
  }
  return true;
}

}  // namespace cleave
