#include "device/cpu/isa/parts.h"

// Quantizing one block is a long chain of dependent steps, so kLanes blocks go through them together.
namespace cleave::cpu::CLEAVE_ISA {
namespace {

constexpr int kVectors = kBlockCols / kLanes;

struct Group {
  const float* values[kLanes];
  InputBlock* out[kLanes];
};

// Lane i of the result combines all the lanes of parts[i]: one tree of shuffles serves them all.
template <class Combine>
CLEAVE_INLINE Floats reduce_each(Floats (&parts)[kLanes], const Combine& combine) {
  CLEAVE_UNROLL for (int i = 0; i + 2 < 2 * kLanes; i += 2) {
    Floats evens = parts[i % kLanes];
    Floats odds = parts[(i + 1) % kLanes];
    deinterleave(evens, odds);
    parts[i / 2] = combine(evens, odds);
  }
  return parts[kLanes - 2];
}

CLEAVE_INLINE Floats sum_of_each(Floats (&parts)[kLanes]) {
  return reduce_each(parts, [](Floats a, Floats b) CLEAVE_INLINE_LAMBDA { return a + b; });
}

CLEAVE_INLINE Floats max_of_each(Floats (&parts)[kLanes]) {
  return reduce_each(parts, [](Floats a, Floats b) CLEAVE_INLINE_LAMBDA { return max(a, b); });
}

void quantize_group(const Group& group) {
  Floats parts[kLanes];
  CLEAVE_UNROLL for (int b = 0; b < kLanes; ++b) {
    parts[b] = magnitude(load(group.values[b]));
    CLEAVE_UNROLL for (int v = 1; v < kVectors; ++v) parts[b] =
        max(parts[b], magnitude(load(group.values[b] + v * kLanes)));
  }
  const Floats scales = max_of_each(parts) * splat(1.0F / 127);
  float inverses[kLanes];
  // The bound keeps the inverse finite.
  store(inverses, zero_where_below(scales, splat(1e-30F), splat(1) / scales));

  Floats first_halves[kLanes];
  CLEAVE_UNROLL for (int b = 0; b < kLanes; ++b) {
    CLEAVE_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats codes = round_nearest(load(group.values[b] + v * kLanes) * splat(inverses[b]));
      store_int8(group.out[b]->codes + v * kLanes, codes);
      parts[b] = v == 0 ? codes : parts[b] + codes;
      if (v + 1 == kVectors / 2) first_halves[b] = parts[b];
    }
  }
  const Floats sums = sum_of_each(parts);
  // InputBlock's four numbers, transposed so that each block's are side by side. A maximum may drop a value
  // that is not a number; the sum brings it back.
  Floats numbers[4] = {fma(sums, splat(0), scales), from_bits(to_ints(sums * splat(-128))), scales * sums,
                       from_bits(to_ints(sum_of_each(first_halves) * splat(-128)))};
  interleave(numbers[0], numbers[1]);
  interleave(numbers[2], numbers[3]);
  interleave(numbers[0], numbers[2]);
  interleave(numbers[1], numbers[3]);
  const Floats in_order[4] = {numbers[0], numbers[2], numbers[1], numbers[3]};
  CLEAVE_UNROLL for (int b = 0; b < kLanes; ++b) {
    __builtin_memcpy(reinterpret_cast<std::byte*>(group.out[b]) + kBlockCols,
                     reinterpret_cast<const std::byte*>(in_order) + 16 * b, 16);
  }
}

}  // namespace

void quantize_input(const InputRows& rows) {
  Group group;
  float padded[kLanes][kBlockCols];
  int filled = 0;
  for (int row = 0; row < rows.rows; ++row) {
    const float* values = rows.values + row * rows.stride;
    auto* out = reinterpret_cast<InputBlock*>(rows.out[row] + rows.out_offset);
    for (int left = rows.count; left > 0; left -= kBlockCols, values += kBlockCols) {
      group.values[filled] = left >= kBlockCols ? values : padded[filled];
      for (int i = 0; i < kBlockCols && left < kBlockCols; i += kLanes)
        store(padded[filled] + i, load_first(values + i, left - i));
      group.out[filled] = out++;
      if (++filled < kLanes) continue;
      quantize_group(group);
      filled = 0;
    }
  }
  if (filled == 0) return;
  for (; filled < kLanes; ++filled) {
    group.values[filled] = group.values[0];
    group.out[filled] = group.out[0];
  }
  quantize_group(group);
}

}  // namespace cleave::cpu::CLEAVE_ISA
