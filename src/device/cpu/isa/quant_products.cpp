#include "device/cpu/isa/panel_walk.h"
#include "device/cpu/isa/parts.h"

namespace cleave::cpu::CLEAVE_ISA {
namespace {

void quantize_input(const float* values, int count, std::byte* out) {
  constexpr int kVectors = kBlockCols / kLanes;
  auto* block = reinterpret_cast<InputBlock*>(out);
  for (const float* end = values + count; values < end; values += kBlockCols, ++block) {
    Floats parts[kVectors];
    Floats largest = splat(0);
    CLEAVE_UNROLL for (int v = 0; v < kVectors; ++v) {
      parts[v] = load(values + v * kLanes);
      largest = max(largest, from_bits(bits_of(parts[v]) & splat_int(0x7fffffff)));
    }
    const float scale = max_lane(largest) * (1.0F / 127);
    // The bound keeps the inverse finite.
    const Floats inverse = splat(scale > 1e-30F ? 1 / scale : 0);
    Floats halves[2] = {splat(0), splat(0)};
    CLEAVE_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats codes = round_nearest(parts[v] * inverse);
      store_int8(block->codes + v * kLanes, codes);
      halves[2 * v / kVectors] += codes;
    }
    const float sum = sum_lanes(halves[0] + halves[1]);
    block->scale = scale;
    block->sum = scale * sum;
    // Unlike a cast, this conversion is defined for a value that is not a number.
    block->centring = _mm_cvtss_si32(_mm_set_ss(-128 * sum));
    block->first_half_centring = _mm_cvtss_si32(_mm_set_ss(-128 * sum_lanes(halves[0])));
  }
}

template <int Bits>
CLEAVE_INLINE Ints load_quad(const std::byte* slices, int quad) {
  if constexpr (Bits == 8) return load_ints(slices + quad * kSliceBytes);
  const Ints both = load_ints(slices + quad / 2 * kSliceBytes);
  const Ints low = (quad % 2 == 0 ? both : shift_right(both, 4)) & splat_int(0x0f0f0f0f);
  if constexpr (Bits == 4) return low;
  constexpr int kHighBits = Bits - 4;
  Ints high = load_ints(slices + (4 + quad * kHighBits / 8) * kSliceBytes);
  const int shift = 4 - quad * kHighBits % 8;
  if (shift != 0) high = shift > 0 ? shift_left(high, shift) : shift_right(high, -shift);
  return low | (high & splat_int(kHighBits == 1 ? 0x10101010 : 0x30303030));
}

template <DType Type>
struct QuantProduct {
  static constexpr QuantForm kForm = quant_form(Type);
  static constexpr int kHeaderBytes = kForm.header_bytes();
  static constexpr int kBlockFactorBytes = kForm.factor_bytes();
  static constexpr int kBlockBytes = kForm.block_bytes();
  static constexpr int kRunBytes = kForm.run_bytes();
  static constexpr int kGroupQuads = kBlockCols / 4 / kForm.groups();
  using Dot = CodeDot<kForm.bits>;

  static constexpr int kMaxTokens = kRegisters == 32 ? 6 : 4;

  static constexpr int vectors(int tokens) { return tokens <= kRegisters / 16 ? 4 : 2; }

  CLEAVE_INLINE static Ints centring(const InputBlock& input, int group) {
    if constexpr (kForm.has_offset() || Dot::kRemovesCentring) return splat_int(0);
    if constexpr (kForm.bits == 8) return splat_int(input.centring);
    if constexpr (kForm.groups() == 1) return shift_right(splat_int(input.centring), 8 - kForm.bits);
    const int32_t first = input.first_half_centring >> (8 - kForm.bits);
    return splat_int(group == 0 ? first : (input.centring >> (8 - kForm.bits)) - first);
  }

  // A run's F16 number, times the block's own factor where the type has one.
  CLEAVE_INLINE static Floats factor(const Tile& tile, int v, const std::byte* halves,
                                     const std::byte* factors) {
    const Floats base = load_f16(halves + vector_offset(tile, v, 2));
    if constexpr (kForm.blocks == 1) return base;
    return base * load_int8(factors + vector_offset(tile, v, 1));
  }

  template <int Tokens, int Vectors>
  CLEAVE_INLINE static void add_group(const Tile& tile, const std::byte* run, const std::byte* block,
                                      int group, const InputBlock* const (&inputs)[Tokens],
                                      Floats (&sums)[Tokens][Vectors]) {
    Ints dots[Tokens][Vectors];
    CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) {
      CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v] = Dot::start(centring(*inputs[t], group));
    }
    CLEAVE_UNROLL for (int quad = group * kGroupQuads; quad < (group + 1) * kGroupQuads; ++quad) {
      typename Dot::Codes codes[Vectors];
      CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) {
        codes[v] =
            Dot::codes(load_quad<kForm.bits>(block + kBlockFactorBytes + vector_offset(tile, v, 4), quad));
      }
      CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) {
        const Ints input = splat_word(inputs[t]->codes + 4 * quad);
        CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v] = Dot::add(dots[t][v], codes[v], input);
      }
    }
    Floats scales[Vectors];
    CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) scales[v] =
        factor(tile, v, run, block + group * kPanelRows);
    CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) {
      const Floats scale = splat(inputs[t]->scale);
      CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats dot = to_floats(Dot::finish(dots[t][v], centring(*inputs[t], group)));
        sums[t][v] = fma(dot, scales[v] * scale, sums[t][v]);
      }
    }
  }

  template <int Tokens, int Vectors>
  [[gnu::noinline]] static void run(const Tile& given) {
    Tile tile = given;
    if constexpr (Vectors >= kPanelVectors) tile.first_vector = 0;
    const std::byte* rows[Tokens];
    Floats sums[Tokens][Vectors];
    CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) {
      rows[t] = tile.inputs[t];
      CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = splat(0);
    }
    const size_t ahead_step = (kRunBytes / kForm.blocks + tile.passes - 1) / tile.passes;
    const size_t input_end = tile.cols / kBlockCols * sizeof(InputBlock);
    const std::byte* run = tile.panel;
    for (size_t input_at = 0; input_at < input_end; run += kRunBytes) {
      const std::byte* block = run + kHeaderBytes;
      for (int b = 0; b < kForm.blocks; ++b, block += kBlockBytes, input_at += sizeof(InputBlock)) {
        for (size_t line = 0; line < ahead_step; line += 64) {
          __builtin_prefetch(tile.ahead + line, 0, 2);
          if constexpr (Vectors > kPanelVectors) __builtin_prefetch(tile.ahead + tile.panel_gap + line, 0, 2);
        }
        tile.ahead += ahead_step;
        const InputBlock* inputs[Tokens];
        CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) inputs[t] =
            reinterpret_cast<const InputBlock*>(rows[t] + input_at);
        CLEAVE_UNROLL for (int group = 0; group < kForm.groups(); ++group)
            add_group(tile, run, block, group, inputs, sums);
        if constexpr (kForm.has_offset()) {
          CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) {
            const Floats offset = factor(tile, v, run + 64, block + kPanelRows);
            CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) sums[t][v] =
                fma(offset, splat(inputs[t]->sum), sums[t][v]);
          }
        }
      }
    }
    store_tile(tile, sums);
  }
};

template <DType... Types>
void add_products(Kernels& kernels) {
  constexpr InputForm kInput{quantize_input, sizeof(InputBlock)};
  ((kernels.products[static_cast<int>(Types)] = {kInput, multiply<QuantProduct<Types>>}), ...);
}

}  // namespace

void add_quant_products(Kernels& kernels) {
  using enum DType;
  add_products<Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K>(kernels);
}

}  // namespace cleave::cpu::CLEAVE_ISA
