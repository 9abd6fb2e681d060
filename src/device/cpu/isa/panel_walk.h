#pragma once

#include "device/cpu/isa/simd.h"
#include "device/cpu/kernels.h"

// The order in which a product visits its panels and tokens, and what it prefetches meanwhile.
namespace cleave::cpu::CLEAVE_ISA {

inline constexpr int kPanelVectors = kPanelRows / kLanes;
inline constexpr int kMaxStreams = 4;

// A few tokens against a few vectors of outputs. Vectors past the first panel's lie `panel_gap` further.
struct Tile {
  const std::byte* panel;
  size_t panel_gap;
  int first_vector;
  int cols;
  const std::byte* const* inputs;

  // For each block of 32 columns that the tile reads, it prefetches `ahead_step` bytes, starting here.
  const std::byte* ahead;
  size_t ahead_step;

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

template <int Vectors>
CLEAVE_INLINE void prefetch_block(Tile& tile) {
  size_t line = 0;
  do {
    CLEAVE_UNROLL for (int v = 0; v < Vectors; v += kPanelVectors) {
      __builtin_prefetch(tile.ahead + v / kPanelVectors * tile.panel_gap + line, 0, 2);
    }
  } while ((line += 64) < tile.ahead_step);
  tile.ahead += tile.ahead_step;
}

template <class Kernel, int Tokens, int Vectors = Kernel::vectors(Tokens)>
CLEAVE_INLINE void run_streams(int streams, Tile& tile) {
  if constexpr (Vectors > kPanelVectors) {
    if (streams * kPanelVectors == Vectors) return Kernel::template run<Tokens, Vectors>(tile);
    run_streams<Kernel, Tokens, Vectors / 2>(streams, tile);
  } else {
    for (tile.first_vector = 0; tile.first_vector < kPanelVectors; tile.first_vector += Vectors) {
      Kernel::template run<Tokens, Vectors>(tile);
    }
    tile.first_vector = 0;
  }
}

template <class Kernel, int Tokens = Kernel::kMaxTokens>
CLEAVE_INLINE void run_tile(int tokens, int streams, Tile& tile) {
  if constexpr (Tokens > 1) {
    if (tokens < Tokens) return run_tile<Kernel, Tokens - 1>(tokens, streams, tile);
  }
  run_streams<Kernel, Tokens>(streams, tile);
}

using Expand = void (*)(const std::byte* panel, int cols, std::byte* out);

// Kernel has kMaxTokens, vectors(tokens) and run<Tokens, Vectors>(tile). It reads what `expand` makes of each
// panel, if that is given.
template <class Kernel>
[[gnu::noinline]] void multiply(const Product& product, Expand expand = nullptr) {
  const Tuning& tuning = *product.tuning;
  const int panels = (product.outputs + kPanelRows - 1) / kPanelRows;
  const int tile_tokens = lesser(Kernel::kMaxTokens, tuning.tile_tokens);
  const int passes = (product.tokens + tile_tokens - 1) / tile_tokens;
  const int most_tokens = (product.tokens + passes - 1) / passes;
  const int fuller_passes = product.tokens - passes * (most_tokens - 1);
  const size_t blocks = (product.cols + kBlockCols - 1) / kBlockCols;
  // A single pass prefetches just ahead of itself; several share the next panel among them.
  const size_t distance = (passes > 1 || expand != nullptr) && tuning.prefetch_bytes > 0
                              ? product.panel_bytes
                              : tuning.prefetch_bytes;
  const size_t share = product.panel_bytes / passes;

  Tile tile{};
  tile.cols = product.cols;
  tile.ahead_step = (share + blocks - 1) / blocks;
  int streams = lesser(tuning.memory_streams, greater(1, Kernel::vectors(most_tokens) / kPanelVectors));
  // A tile takes one panel from each of several long stretches, which memory serves faster than one.
  for (int start = 0; start < panels; streams /= 2) {
    const int stretch = (panels - start) / streams;
    tile.panel_gap = stretch * product.panel_bytes;
    tile.out_gap = stretch * kPanelRows;
    for (int index = start; index < start + stretch; ++index) {
      const std::byte* panel = product.panels + index * product.panel_bytes;
      if (expand != nullptr) expand(panel, product.cols, product.scratch);
      tile.panel = expand != nullptr ? product.scratch : panel;
      tile.out_column = product.out_column + index * kPanelRows;
      tile.outputs = product.outputs - index * kPanelRows;
      for (int pass = 0, first = 0; pass < passes; ++pass) {
        const int tokens = pass < fuller_passes ? most_tokens : most_tokens - 1;
        tile.inputs = product.inputs + first;
        tile.out = product.out + first;
        tile.ahead = panel + distance + pass * share;
        run_tile<Kernel>(tokens, streams, tile);
        first += tokens;
      }
    }
    start += streams * stretch;
  }
}

}  // namespace cleave::cpu::CLEAVE_ISA
