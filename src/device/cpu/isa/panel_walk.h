#pragma once

#include "device/cpu/isa/simd.h"
#include "device/cpu/kernels.h"

// The order in which a product visits its panels and tokens, and what it prefetches meanwhile.
namespace cleave::cpu::CLEAVE_ISA {

inline constexpr int kPanelVectors = kPanelRows / kLanes;

// A few tokens against a few vectors of outputs. Vectors past the first panel's lie `panel_gap` further.
struct Tile {
  const std::byte* panel;
  size_t panel_gap;
  int first_vector;
  int cols;
  const std::byte* const* inputs;

  // While the tile reads its panel, it prefetches 1 / `passes` of a panel, starting here.
  const std::byte* ahead;
  int passes;

  float* const* out;
  int out_column;
  int out_gap;
  int outputs;  // that exist, counted from the first panel's start
};

// Where vector v of a tile starts, within a row of the panel that gives each lane `lane_bytes`.
CLEAVE_INLINE size_t vector_offset(const Tile& tile, int v, int lane_bytes) {
  return v / kPanelVectors * tile.panel_gap + (tile.first_vector + v % kPanelVectors) * kLanes * lane_bytes;
}

template <int Tokens, int Vectors>
CLEAVE_INLINE void store_tile(const Tile& tile, const Floats (&sums)[Tokens][Vectors]) {
  CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) {
    const int column = v / kPanelVectors * tile.out_gap + (tile.first_vector + v % kPanelVectors) * kLanes;
    CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) {
      store_first(tile.out[t] + tile.out_column + column, sums[t][v], tile.outputs - column);
    }
  }
}

// Kernel has kMaxTokens, vectors(tokens) and run<Tokens, Vectors>(tile).
template <class Kernel, int Tokens = Kernel::kMaxTokens>
CLEAVE_INLINE void run_panels(int tokens, bool two_panels, Tile tile) {
  if constexpr (Tokens > 1) {
    if (tokens < Tokens) return run_panels<Kernel, Tokens - 1>(tokens, two_panels, tile);
  }
  constexpr int kVectors = Kernel::vectors(Tokens);
  if constexpr (kVectors == 2 * kPanelVectors) {
    if (two_panels) return Kernel::template run<Tokens, kVectors>(tile);
  }
  constexpr int kStep = lesser(kVectors, kPanelVectors);
  for (; tile.first_vector < kPanelVectors; tile.first_vector += kStep)
    Kernel::template run<Tokens, kStep>(tile);
}

template <class Kernel>
void multiply(const Product& product) {
  // Far enough ahead to cover the latency of memory, when one pass streams through the weights.
  constexpr size_t kStreamAhead = 2048;
  const int panels = (product.outputs + kPanelRows - 1) / kPanelRows;
  const int passes = (product.tokens + Kernel::kMaxTokens - 1) / Kernel::kMaxTokens;
  const int most_tokens = (product.tokens + passes - 1) / passes;
  // Panels are paired across the two halves of the range, which makes two long streams of memory.
  const int pairs = Kernel::vectors(most_tokens) > kPanelVectors ? panels / 2 : 0;
  const int half = panels - pairs;
  const size_t share = product.panel_bytes / passes;

  Tile tile{};
  tile.panel_gap = half * product.panel_bytes;
  tile.cols = product.cols;
  tile.passes = passes;
  tile.out_gap = half * kPanelRows;
  for (int panel = 0; panel < half; ++panel) {
    tile.panel = product.panels + panel * product.panel_bytes;
    tile.out_column = product.out_column + panel * kPanelRows;
    tile.outputs = product.outputs - panel * kPanelRows;
    for (int pass = 0, first = 0; pass < passes; ++pass) {
      const int tokens = most_tokens - (pass < product.tokens - passes * (most_tokens - 1) ? 0 : 1);
      tile.inputs = product.inputs + first;
      tile.out = product.out + first;
      tile.ahead = tile.panel + (passes == 1 ? kStreamAhead : product.panel_bytes + pass * share);
      run_panels<Kernel>(tokens, panel < pairs, tile);
      first += tokens;
    }
  }
}

}  // namespace cleave::cpu::CLEAVE_ISA
