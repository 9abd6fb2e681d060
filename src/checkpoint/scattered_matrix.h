#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/byte_source.h"
#include "base/numbers.h"
#include "checkpoint/quantization.h"

namespace cleave {

enum class ScaleType : uint8_t { f32, f16, bf16, e8m0, e4m3 };

constexpr int64_t scale_bytes(ScaleType type) {
  return type == ScaleType::f32 ? 4 : type <= ScaleType::bf16 ? 2 : 1;
}

// A quantized matrix whose codes, scales and zero points lie in separate tensors of known, checked shapes.
struct ScatteredMatrix {
  struct Part {
    std::shared_ptr<const ByteSource> file;
    uint64_t offset = 0;
    ScaleType type = ScaleType::f32;  // of scales
  };

  QuantMethod method = QuantMethod::fp8;
  WeightFormat format;
  DType dtype = DType::FP8;  // to gather into
  int64_t rows = 0;
  int64_t cols = 0;
  Part codes, scales;
  std::optional<Part> zero_points, global_scale;
  std::shared_ptr<const std::vector<int32_t>> column_order;

  int64_t groups() const { return ceil_div<int64_t>(cols, format.tile_cols); }

  // AWQ and GPTQ keep the outputs innermost, so a row is strewn over the whole of each tensor.
  bool is_transposed() const { return method >= QuantMethod::awq; }

  // Integers come eight to a word.
  int64_t code_bytes_a_row() const {
    if (format.codes == WeightCodes::fp8) return cols;
    return format.codes == WeightCodes::int4 ? 4 * ceil_div<int64_t>(cols, 8) : ceil_div<int64_t>(cols, 2);
  }

  // As blocks of `dtype`. If it is transposed, `first` must be a multiple of 8.
  void gather(int64_t first, int64_t count, std::byte* out) const;

  // Whether every zero point is 8, the middle code.
  bool is_centred() const;
};

}  // namespace cleave
