#include "device/cpu/isa/float_tile.h"
#include "device/cpu/isa/parts.h"
#include "device/cpu/isa/quant_forms.h"

// Products of E4M3 weights, which BF16 holds exactly, and the activations that BF16 weights would meet.
namespace cleave::cpu::CLEAVE_ISA {
namespace {

// The input for a quad of weights is this many words.
constexpr int kQuadParts = Bf16Steps::kInputBytes;

// What multiplies the next four bytes of input.
CLEAVE_INLINE Floats quad_part(Ints quad, int part) {
#if defined(CLEAVE_NATIVE_BF16)
  return e4m3_pairs_to_bf16(quad, part == 1);
#else
  return from_top_e4m3(shift_left(quad, 24 - 8 * fp8_byte(part)));
#endif
}

template <DType Type>
struct Fp8Product {
  using Form = Packed<Type>;

  static constexpr int kMaxTokens = kRegisters == 32 ? 6 : 4;
  static constexpr int vectors(int tokens) { return tokens == 1 ? kRegisters / 4 : tokens == 2 ? 4 : 2; }

  template <int Tokens, int Vectors>
  CLEAVE_INLINE static void add_block(const Tile& tile, BlockPlace at, size_t index,
                                      Floats (&dots)[Tokens][Vectors]) {
    for (int quad = 0; quad < kBlockQuads; ++quad) {
      const size_t input_at = (index * kBlockCols + 4 * quad) * Bf16Steps::kInputBytes;
      CLEAVE_UNROLL for (int part = 0; part < kQuadParts; ++part) {
        Floats weights[Vectors];
        CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) {
          weights[v] = quad_part(load_ints(at.block + quad * kSliceBytes + vector_offset(tile, v, 4)), part);
        }
        CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) {
          const Floats input = from_bits(splat_word(tile.inputs[t] + input_at + 4 * part));
          CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v] =
              Bf16Steps::add(dots[t][v], weights[v], input);
        }
      }
    }
  }

  template <int Tokens, int Vectors>
  [[gnu::noinline]] static void run(const Tile& given) {
    Tile tile = given;
    Floats sums[Tokens][Vectors];
    Floats dots[Tokens][Vectors];
    CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) {
      CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = dots[t][v] = splat(0);
    }
    const size_t last = (tile.cols - 1) / kBlockCols;
    for_each_block<Form>(tile.panel, tile.cols, [&](BlockPlace at, size_t index) CLEAVE_INLINE_LAMBDA {
      prefetch_block<Vectors>(tile);
      add_block(tile, at, index, dots);
      if ((index + 1) % Form::kBlocks != 0 && index != last) return;
      CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats scale = Form::scale(tile, v, at, 0);
        CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) {
          sums[t][v] = fma(dots[t][v], scale, sums[t][v]);
          dots[t][v] = splat(0);
        }
      }
    });
    store_tile(tile, sums);
  }
};

template <DType Type>
void multiply_fp8(const Product& product) {
  multiply<Fp8Product<Type>>(product);
}

}  // namespace

void add_fp8_products(Kernels& kernels) {
  kernels.products[static_cast<int>(DType::FP8)] = {kFloatInput<Bf16Steps>, multiply_fp8<DType::FP8>};
  kernels.products[static_cast<int>(DType::MXFP8)] = {kFloatInput<Bf16Steps>, multiply_fp8<DType::MXFP8>};
}

}  // namespace cleave::cpu::CLEAVE_ISA
