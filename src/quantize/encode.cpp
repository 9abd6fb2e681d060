#include "quantize/encode.h"

#include <vector>

#include "base/error.h"
#include "base/gathered_blocks.h"
#include "quantize/gguf_blocks.h"
#include "quantize/group.h"

namespace cleave::quantize {
namespace {

// Far beyond any real weight, and small enough that sums of squares stay finite.
constexpr float kLargestValue = 1e15F;
constexpr int64_t kRowsAtOnce = 32;

float checked_largest(std::span<const float> values) {
  // As integers, magnitudes keep their order, and NaN comes last.
  LaneBits most{};
  for (size_t i = 0; i < values.size(); i += kLanes) {
    LaneBits bits;
    std::memcpy(&bits, &values[i], sizeof bits);
    bits &= 0x7fffffff;
    most = bits > most ? bits : most;
  }
  const auto largest = std::bit_cast<float>(std::max({most[0], most[1], most[2], most[3]}));
  if (!(largest <= kLargestValue)) fail("it holds the value {}", largest);
  return largest;
}

// Calls use(values, largest magnitude) for each row, padded with zeros to a multiple of `multiple`.
template <class Use>
void read_rows(const Source& source, int64_t first, int64_t count, int64_t multiple, const Use& use) {
  const StoredTensor& stored = source.stored;
  std::vector<std::byte> bytes(std::min(count, kRowsAtOnce) * stored.row_bytes());
  std::vector<float> values(round_up(stored.cols, multiple));
  for (int64_t i = 0; i < count; ++i) {
    if (i % kRowsAtOnce == 0) stored.read_rows(first + i, std::min(kRowsAtOnce, count - i), bytes.data());
    stored.decode_row(&bytes[i % kRowsAtOnce * stored.row_bytes()], values.data());
    try {
      use(values, checked_largest(values));
    } catch (const Error& error) {
      fail("{}: cannot quantize row {} of {}: {}", stored.source->name(), first + i, source.name,
           error.what());
    }
  }
}

// The scale is a BF16 number, so that an engine which keeps it as one gets the same weights.
float fp8_scale(const Group<E4m3Grid>& row, float largest) {
  Best<float> best;
  for (const float room : {1.F, 1.02F, 1.04F, 1.06F}) {
    const float scale = from_bf16(to_bf16(room * largest / E4m3Grid::kLargest));
    if (std::isnormal(scale)) best.offer(scale, row.error({scale}));
  }
  return best.choice > 0 ? best.choice : 1;
}

Fp8Block fp8_block(std::span<const float> values, float scale) {
  Fp8Block block{scale};
  Group(E4m3Grid(), values).write_codes({scale}, block.codes.data());
  return block;
}

Mxfp8Block mxfp8_block(std::span<const float> values) {
  std::array<std::byte, mxfp8_bytes(32)> bytes;
  encode_mxfp8(values.data(), 32, bytes.data());
  Mxfp8Block block{std::to_integer<uint8_t>(bytes.back())};
  std::memcpy(block.codes.data(), bytes.data(), block.codes.size());
  return block;
}

Nvfp4Block nvfp4_block(std::span<const float> values, float global_scale) {
  constexpr size_t kGroup = 16;
  constexpr int kLargestCode = 0x7e;
  const auto line_of = [&](int code) { return Line{from_fp8(code) / 2 / global_scale}; };
  Nvfp4Block block{1, global_scale};
  for (size_t g = 0; g < block.scales.size(); ++g) {
    const Group group(E2m1Grid(), values.subspan(g * kGroup, kGroup));
    const int nearest = to_fp8(std::abs(group.extreme()) * global_scale * 2 / E2m1Grid::kLargest);
    Best<int> best;
    // The last few put the extreme value on the level 4, which leaves no wide gap below it.
    for (const int step : {0, -1, 1, -2, 4, 5, 6}) {
      const int code = std::clamp(nearest + step, 0, kLargestCode);
      best.offer(code, group.error(line_of(code)));
    }
    block.scales[g] = best.choice;
    std::array<uint8_t, kGroup> codes;
    group.write_codes(line_of(best.choice), codes.data());
    for (size_t j = 0; j < kGroup / 2; ++j)
      block.codes[g * kGroup / 2 + j] = codes[2 * j] | codes[2 * j + 1] << 4;
  }
  return block;
}

// `row_scale` is FP8's scale, or NVFP4's global one.
void encode_block(DType dtype, std::span<const float> values, float row_scale, std::byte* out) {
  const auto put = [out](const auto& block) { std::memcpy(out, &block, sizeof block); };
  if (dtype == DType::FP8) return put(fp8_block(values, row_scale));
  if (dtype == DType::MXFP8) return put(mxfp8_block(values));
  if (dtype == DType::NVFP4) return put(nvfp4_block(values, row_scale));
  QuantBlock block;
  fit_block(dtype, values, block);
  join_block(dtype, block, out);
}

}  // namespace

void encode_rows(const Source& source, int64_t first, int64_t count, DType dtype, std::byte* out,
                 std::optional<float> global_scale) {
  const size_t size = info(dtype).block_values;
  read_rows(source, first, count, info(dtype).block_values, [&](std::span<const float> row, float largest) {
    const float row_scale = dtype == DType::FP8 ? fp8_scale({{}, row}, largest)
                                                : global_scale.value_or(global_scale_for(largest));
    for (size_t at = 0; at < row.size(); at += size, out += info(dtype).block_bytes) {
      encode_block(dtype, row.subspan(at, size), row_scale, out);
    }
  });
}

float largest_magnitude(const Source& source) {
  float most = 0;
  read_rows(source, 0, source.stored.rows, kLanes,
            [&](std::span<const float>, float largest) { most = std::max(most, largest); });
  return most;
}

float global_scale_for(float largest) {
  return E4m3Grid::kLargest * E2m1Grid::kLargest / 2 / std::max(largest, 1 / kLargestValue);
}

}  // namespace cleave::quantize
