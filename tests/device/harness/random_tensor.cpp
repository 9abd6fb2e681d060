#include "device/harness/random_tensor.h"

#include <cmath>
#include <cstring>

#include "base/numbers.h"

namespace cleave::harness {
namespace {

// Where a block keeps its F16 numbers, and about how much they are multiplied by.
struct Scales {
  std::vector<int> offsets;
  float gain;
};

Scales scales_of(DType dtype) {
  switch (dtype) {
    case DType::F16:
      return {{0}, 1};
    case DType::Q8_0:
      return {{0}, 64};
    case DType::Q4_0:
    case DType::Q5_0:
      return {{0}, 8};
    case DType::Q4_1:
    case DType::Q5_1:
      return {{0, 2}, 16};
    case DType::Q4_K:
    case DType::Q5_K:
      return {{0, 2}, 512};
    case DType::Q6_K:
      return {{208}, 1024};
    default:
      return {{}, 1};
  }
}

}  // namespace

std::vector<float> random_floats(Random& random, size_t count, float bound) {
  std::vector<float> values(count);
  for (float& value : values) value = bound * (static_cast<float>(random()) * 0x1p-30F - 1);
  return values;
}

std::vector<float> exact_inputs(Random& random, size_t count) {
  std::vector<float> values(count);
  float step = 0;
  size_t peak = 0;
  for (size_t i = 0; i < count; ++i) {
    if (i % 32 == 0) {
      step = std::ldexp(random() % 16 == 0 ? 0.0F : 1.0F, -static_cast<int>(5 + random() % 3));
      peak = i + random() % 32;
    }
    const int code = i == peak ? (random() % 2 == 0 ? 127 : -127) : static_cast<int>(random() % 255) - 127;
    values[i] = step * static_cast<float>(code);
  }
  return values;
}

StoredTensor random_tensor(Random& random, DType dtype, int rows, int cols) {
  std::string bytes(rows * stored_bytes(dtype, cols), '\0');
  if (is_quantized(dtype)) {
    for (char& byte : bytes) byte = static_cast<char>(random() >> 8);
  }
  const Scales scales = scales_of(dtype);
  const float bound = 2 / std::sqrt(static_cast<float>(cols)) / scales.gain;
  const size_t block_bytes = info(dtype).block_bytes;
  const std::vector<float> values = random_floats(random, bytes.size() / block_bytes + 1, bound);
  for (size_t block = 0; block < bytes.size() / block_bytes; ++block) {
    char* at = &bytes[block * block_bytes];
    const uint16_t bf16 = to_bf16(values[block]);
    if (dtype == DType::F32) std::memcpy(at, &values[block], 4);
    if (dtype == DType::BF16) std::memcpy(at, &bf16, 2);
    for (size_t i = 0; i < scales.offsets.size(); ++i) {
      const uint16_t half = to_f16(values[block + i]);
      std::memcpy(at + scales.offsets[i], &half, 2);
    }
  }
  return {memory_source("random", std::move(bytes)), 0, dtype, rows, cols};
}

}  // namespace cleave::harness
