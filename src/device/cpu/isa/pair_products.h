#pragma once

#include "device/cpu/isa/quant_forms.h"

// Quantized products with i8mm's smmla, which multiplies two tokens by two rows over eight columns: twice the
// work of a dot product. Its lanes are (token 0, row 0), (token 0, row 1), (token 1, row 0), (token 1, row
// 1). They stay in that order until they are stored, and each meets the arithmetic of quant_products.cpp, so
// the bits are the same.
namespace cleave::cpu::CLEAVE_ISA {

// The low or the high half of each, side by side.
CLEAVE_INLINE Floats join_halves(Floats a, Floats b, bool high) {
  const float64x2_t first = vreinterpretq_f64_f32(a);
  const float64x2_t second = vreinterpretq_f64_f32(b);
  return vreinterpretq_f32_f64(high ? vzip2q_f64(first, second) : vzip1q_f64(first, second));
}

// As Expansion, but the codes are signed, and the two vectors of two quads become one for rows 0 and 1 and
// one for rows 2 and 3.
template <class From>
void expand_for_pairs(const std::byte* panel, int cols, std::byte* out) {
  using To = typename Expansion<From>::To;
  const uint8x16_t centre = vdupq_n_u8(From::kHasOffset ? 0 : 1 << (From::kBits - 1));
  for_each_block<From>(panel, cols, [&](BlockPlace at, size_t index) CLEAVE_INLINE_LAMBDA {
    for (int v = 0; v < kPanelVectors; ++v) {
      std::byte* lanes = out + index * To::kBlockBytes + v * sizeof(Floats);
      Expansion<From>::store_factors(v, at, lanes);
      const auto codes = [&](int quad) CLEAVE_INLINE_LAMBDA {
        return vreinterpretq_f32_u8(vreinterpretq_u8_s32(From::quad({}, v, at, quad)) - centre);
      };
      CLEAVE_UNROLL for (int quad = 0; quad < kBlockQuads; quad += 2) {
        Floats first = codes(quad);
        Floats second = codes(quad + 1);
        interleave(first, second);
        store(lanes + To::kFactorBytes + quad * kSliceBytes, first);
        store(lanes + To::kFactorBytes + (quad + 1) * kSliceBytes, second);
      }
    }
  });
}

template <class Form>
struct PairProduct {
  static constexpr int kMaxTokens = 4;
  static constexpr int kSteps = kBlockQuads / 2 / Form::kGroups;  // of eight columns, in a group

  // With offsets, the tokens' sums need registers too.
  static constexpr int vectors(int /*tokens*/) { return Form::kHasOffset && Form::kGroups == 1 ? 2 : 4; }

  // One group of two tokens.
  struct Pair {
    int8x16_t codes[kSteps];
    Floats scale;
    Floats sum;
  };

  CLEAVE_INLINE static Pair load_pair(const InputBlock& first, const InputBlock& second, int group) {
    Pair pair{};
    CLEAVE_UNROLL for (int step = 0; step < kSteps; ++step) {
      const int at = (group * kSteps + step) / 2 * 16;
      pair.codes[step] =
          vreinterpretq_s8_f32(join_halves(load(first.codes + at), load(second.codes + at), step % 2 == 1));
    }
    pair.scale = join_halves(splat(first.scale), splat(second.scale), false);
    pair.sum = join_halves(splat(group_sum<Form::kGroups>(first, group)),
                           splat(group_sum<Form::kGroups>(second, group)), false);
    return pair;
  }

  // Half h of a tile is its rows 2h and 2h + 1.
  template <int Pairs, int Halves>
  CLEAVE_INLINE static void add_group(const std::byte* block, int group, const Pair (&pairs)[Pairs],
                                      Floats (&sums)[Pairs][Halves]) {
    CLEAVE_UNROLL for (int h = 0; h < Halves; ++h) {
      Ints dots[Pairs] = {};
      CLEAVE_UNROLL for (int step = 0; step < kSteps; ++step) {
        const int slice = 2 * (group * kSteps + step) + h % 2;
        const auto codes =
            load_as<int8x16_t>(block + Form::kFactorBytes + slice * kSliceBytes + h / 2 * sizeof(Floats));
        CLEAVE_UNROLL for (int p = 0; p < Pairs; ++p) dots[p] =
            vmmlaq_s32(dots[p], pairs[p].codes[step], codes);
      }
      const auto factors = [&](int slice) CLEAVE_INLINE_LAMBDA {
        return vreinterpretq_f32_f64(
            vdupq_n_f64(load_as<double>(block + slice * kSliceBytes + h * sizeof(double))));
      };
      CLEAVE_UNROLL for (int p = 0; p < Pairs; ++p) {
        sums[p][h] = fma(to_floats(dots[p]), factors(group) * pairs[p].scale, sums[p][h]);
        if constexpr (Form::kHasOffset)
          sums[p][h] = fma(factors(Form::kGroups + group), pairs[p].sum, sums[p][h]);
      }
    }
  }

  template <int Tokens, int Vectors>
  [[gnu::noinline]] static void run(const Tile& given) {
    constexpr int kPairs = (Tokens + 1) / 2;
    Tile tile = given;
    const InputBlock* rows[2 * kPairs];
    // A token without a partner is paired with itself.
    CLEAVE_UNROLL for (int t = 0; t < 2 * kPairs; ++t) {
      rows[t] = reinterpret_cast<const InputBlock*>(tile.inputs[lesser(t, Tokens - 1)]);
    }
    Floats sums[kPairs][2 * Vectors] = {};
    const std::byte* start = tile.panel + vector_offset(tile, 0, 4);
    for_each_block<Form>(start, tile.cols, [&](BlockPlace at, size_t index) CLEAVE_INLINE_LAMBDA {
      prefetch_block<Vectors>(tile);
      CLEAVE_UNROLL for (int group = 0; group < Form::kGroups; ++group) {
        Pair pairs[kPairs];
        CLEAVE_UNROLL for (int p = 0; p < kPairs; ++p) pairs[p] =
            load_pair(rows[2 * p][index], rows[2 * p + 1][index], group);
        add_group(at.block, group, pairs, sums);
      }
    });
    Floats by_token[Tokens][Vectors];
    CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) {
      CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) {
        by_token[t][v] = join_halves(sums[t / 2][2 * v], sums[t / 2][2 * v + 1], t % 2 == 1);
      }
    }
    store_tile(tile, by_token);
  }
};

}  // namespace cleave::cpu::CLEAVE_ISA
