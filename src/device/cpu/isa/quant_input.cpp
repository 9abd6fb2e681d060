#include "device/cpu/isa/parts.h"

namespace cleave::cpu::CLEAVE_ISA {
namespace {

constexpr int kVectors = kBlockCols / kLanes;

// Lane i of the result combines all the lanes of parts[i % Count]: one tree of shuffles serves them all.
template <int Count, class Combine>
CLEAVE_INLINE Floats reduce_each(Floats (&parts)[Count], const Combine& combine) {
  CLEAVE_UNROLL for (int left = kLanes; left > 1; left /= 2) {
    const int vectors = greater(1, Count * left / kLanes);
    CLEAVE_UNROLL for (int i = 0; i < vectors; i += 2) {
      Floats evens = parts[i];
      Floats odds = parts[lesser(i + 1, vectors - 1)];
      deinterleave(evens, odds);
      parts[i / 2] = combine(evens, odds);
    }
  }
  return parts[0];
}

template <int Blocks>
CLEAVE_INLINE void quantize_blocks(const float* values, InputBlock* blocks) {
  Floats largest[Blocks];
  CLEAVE_UNROLL for (int b = 0; b < Blocks; ++b) {
    largest[b] = magnitude(load(values + b * kBlockCols));
    CLEAVE_UNROLL for (int v = 1; v < kVectors; ++v) {
      largest[b] = max(largest[b], magnitude(load(values + b * kBlockCols + v * kLanes)));
    }
  }
  const Floats scales =
      reduce_each(largest, [](Floats a, Floats b) { return max(a, b); }) * splat(1.0F / 127);
  // The bound keeps the inverse finite.
  const Floats inverses = zero_where_below(scales, splat(1e-30F), splat(1) / scales);

  Floats halves[2 * Blocks];
  CLEAVE_UNROLL for (int b = 0; b < Blocks; ++b) {
    CLEAVE_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats codes = round_nearest(load(values + b * kBlockCols + v * kLanes) * splat(inverses[b]));
      store_int8(blocks[b].codes + v * kLanes, codes);
      Floats& half = halves[2 * b + 2 * v / kVectors];
      half = v % (kVectors / 2) == 0 ? codes : half + codes;
    }
  }
  const Floats sums = reduce_each(halves, [](Floats a, Floats b) { return a + b; });
  int32_t centrings[kLanes];
  store(centrings, from_bits(to_ints(sums * splat(-128))));
  CLEAVE_UNROLL for (int b = 0; b < Blocks; ++b) {
    blocks[b].scale = scales[b];
    blocks[b].sum = scales[b] * (sums[2 * b] + sums[2 * b + 1]);
    // Unsigned, since a value that is not a number may have become any integer.
    blocks[b].centring = static_cast<int32_t>(static_cast<uint32_t>(centrings[2 * b]) + centrings[2 * b + 1]);
    blocks[b].first_half_centring = centrings[2 * b];
  }
}

}  // namespace

void quantize_input(const float* values, int count, std::byte* out) {
  constexpr int kTogether = lesser(4, kLanes / 2);
  auto* blocks = reinterpret_cast<InputBlock*>(out);
  for (; count >= kTogether * kBlockCols; count -= kTogether * kBlockCols) {
    quantize_blocks<kTogether>(values, blocks);
    values += kTogether * kBlockCols;
    blocks += kTogether;
  }
  for (; count > 0; count -= kBlockCols, values += kBlockCols, ++blocks) {
    float padded[kBlockCols];
    CLEAVE_UNROLL for (int i = 0; i < kBlockCols; i += kLanes)
        store(padded + i, load_first(values + i, count - i));
    quantize_blocks<1>(padded, blocks);
  }
}

}  // namespace cleave::cpu::CLEAVE_ISA
