#include "device/cpu/isa/float_tile.h"
#include "device/cpu/isa/panel_walk.h"
#include "device/cpu/isa/parts.h"

namespace cleave::cpu::CLEAVE_ISA {
namespace {

template <class Steps>
struct FloatProduct {
  static constexpr int kMaxTokens = kFloatTileRows;

  static constexpr int vectors(int tokens) {
    if (tokens == 1) return 8;
    return tokens == 2 ? 4 : kFloatTileVectors;
  }

  template <int Tokens, int Vectors>
  [[gnu::noinline]] static void run(const Tile& tile) {
    constexpr size_t kStepBytes = kPanelRows * Steps::kLaneBytes;
    size_t offsets[Vectors];
    Floats sums[Tokens][Vectors];
    CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) {
      offsets[v] = vector_offset(tile, v, Steps::kLaneBytes);
      CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) sums[t][v] = splat(0);
    }
    const int steps = (tile.cols + Steps::kCols - 1) / Steps::kCols;
    const size_t ahead_step = (tile.ahead_step * Steps::kCols + kBlockCols - 1) / kBlockCols;
    const FloatWalk walk{tile.panel, kStepBytes, steps, tile.ahead, ahead_step};
    accumulate<Steps>(walk, offsets, tile.inputs, 0, sums);
    store_tile(tile, sums);
  }
};

template <class Steps>
void multiply_floats(const Product& product) {
  multiply<FloatProduct<Steps>>(product);
}

}  // namespace

void add_float_products(Kernels& kernels) {
  kernels.products[static_cast<int>(DType::F32)] = {kFloatInput<F32Steps>, multiply_floats<F32Steps>};
  kernels.products[static_cast<int>(DType::F16)] = {kFloatInput<F32Steps>, multiply_floats<F16Steps>};
  kernels.products[static_cast<int>(DType::BF16)] = {kFloatInput<Bf16Steps>, multiply_floats<Bf16Steps>};
}

}  // namespace cleave::cpu::CLEAVE_ISA
