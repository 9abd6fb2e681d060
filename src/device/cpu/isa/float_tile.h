#pragma once

#include "device/cpu/isa/simd.h"
#include "device/cpu/kernels.h"

// The inner loop of every product in floating point: of weights, of keys and of values.
namespace cleave::cpu::CLEAVE_ISA {

// Each of these describes a matrix whose lanes hold kLaneBytes a step. A step takes kParts multiplications,
// each by the next four bytes of the input.
struct F32Steps {
  static constexpr int kLaneBytes = 4, kParts = 1, kCols = 1, kInputBytes = 4;

  CLEAVE_INLINE static Floats part(const std::byte* at, int /*part*/) { return load(at); }
  CLEAVE_INLINE static Floats add(Floats sums, Floats weights, Floats input) {
    return fma_splat(weights, input, sums);
  }

  CLEAVE_INLINE static void store_input(std::byte* at, Floats low, Floats high) {
    store(at, low);
    store(at + sizeof low, high);
  }
};

struct F16Steps : F32Steps {
  static constexpr int kLaneBytes = 2;

  CLEAVE_INLINE static Floats part(const std::byte* at, int /*part*/) { return load_f16(at); }
};

#if defined(CLEAVE_NATIVE_BF16)
struct Bf16Steps : F32Steps {
  static constexpr int kCols = 2, kInputBytes = 2;

  CLEAVE_INLINE static Floats add(Floats sums, Floats weights, Floats input) {
    return dot_bf16(sums, weights, input);
  }
  CLEAVE_INLINE static void store_input(std::byte* at, Floats low, Floats high) { store_bf16(at, low, high); }
};
#else
struct Bf16Steps : F32Steps {
  static constexpr int kParts = 2, kCols = 2;

  CLEAVE_INLINE static Floats part(const std::byte* at, int part) {
    return from_bits(part == 0 ? shift_left(load_ints(at), 16) : load_ints(at) & splat_int(-0x10000));
  }
};
#endif

template <class Steps>
CLEAVE_INLINE void prepare_row(const float* values, int count, float scale, std::byte* out) {
  const int padded = (count + kBlockCols - 1) / kBlockCols * kBlockCols;
  for (int i = 0; i < padded; i += 2 * kLanes) {
    Steps::store_input(out + i * Steps::kInputBytes, load_first(values + i, count - i) * splat(scale),
                       load_first(values + i + kLanes, count - i - kLanes) * splat(scale));
  }
}

template <class Steps>
void prepare_floats(const InputRows& rows) {
  for (int row = 0; row < rows.rows; ++row) {
    prepare_row<Steps>(rows.values + row * rows.stride, rows.count, 1, rows.out[row] + rows.out_offset);
  }
}

template <class Steps>
inline constexpr InputForm kFloatInput{prepare_floats<Steps>, kBlockCols* Steps::kInputBytes};

inline constexpr int kFloatTileRows = 6;
inline constexpr int kFloatTileVectors = kRegisters / 8;

struct FloatWalk {
  const std::byte* matrix;
  size_t step_bytes;
  int steps;
  const std::byte* ahead;  // prefetched at the same offsets as `matrix` is read
  size_t ahead_step;
};

// Adds to `sums` the rows of `inputs`, from byte `input_at` on, times the matrix's vectors at `offsets`.
template <class Steps, int Rows, int Vectors>
CLEAVE_INLINE void accumulate(FloatWalk walk, const size_t (&offsets)[Vectors],
                              const std::byte* const* inputs, size_t input_at,
                              Floats (&sums)[Rows][Vectors]) {
  constexpr int kVectorsPerLine = 64 / (kLanes * Steps::kLaneBytes);
  const std::byte* rows[Rows];
  CLEAVE_UNROLL for (int r = 0; r < Rows; ++r) rows[r] = inputs[r];
  const size_t input_end = input_at + static_cast<size_t>(walk.steps) * Steps::kParts * 4;
  for (; input_at < input_end; input_at += Steps::kParts * 4) {
    CLEAVE_UNROLL for (int v = 0; v < Vectors; v += kVectorsPerLine)
        __builtin_prefetch(walk.ahead + offsets[v], 0, 2);
    CLEAVE_UNROLL for (int part = 0; part < Steps::kParts; ++part) {
      Floats weights[Vectors];
      CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] =
          Steps::part(walk.matrix + offsets[v], part);
      CLEAVE_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats input = from_bits(splat_word(rows[r] + input_at + 4 * part));
        CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] =
            Steps::add(sums[r][v], weights[v], input);
      }
    }
    walk.matrix += walk.step_bytes;
    walk.ahead += walk.ahead_step;
  }
}

}  // namespace cleave::cpu::CLEAVE_ISA
