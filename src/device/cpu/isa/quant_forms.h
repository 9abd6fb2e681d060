#pragma once

#include "device/cpu/isa/panel_walk.h"

// The ways in which a product reads quantized weights: as they are packed, or expanded to whole bytes.
namespace cleave::cpu::CLEAVE_ISA {

// Where a tile has got to in its first panel.
struct BlockPlace {
  const std::byte* run;
  const std::byte* block;
};

template <DType Type>
struct Packed {
  static constexpr QuantForm kForm = quant_form(Type);
  static constexpr int kHeaderBytes = kForm.header_bytes();
  static constexpr int kScaleBytes = kForm.scale_bytes();
  static constexpr int kFactorBytes = kForm.factor_bytes();
  static constexpr int kBlockBytes = kForm.block_bytes();
  static constexpr int kBlocks = kForm.blocks;
  static constexpr int kGroups = kForm.groups();
  static constexpr bool kHasOffset = kForm.has_offset();

  // Of what quad() gives. Without an offset, it is centred on 2^(kBits - 1).
  static constexpr int kBits = kForm.codes == CodeKind::iq4    ? 8
                               : kForm.codes == CodeKind::e2m1 ? 5
                                                               : kForm.bits;

  template <int Lowest, int Width>
  CLEAVE_INLINE static Ints plane(const std::byte* slices, int quad) {
    Ints bits = load_ints(slices + (Lowest + quad * Width / 8) * kSliceBytes);
    const int shift = Lowest - quad * Width % 8;
    if (shift != 0) bits = shift > 0 ? shift_left(bits, shift) : shift_right(bits, -shift);
    return Width == 8 ? bits
                      : bits & splat_int(static_cast<int32_t>(0x01010101U * (((1U << Width) - 1) << Lowest)));
  }

  struct Levels {
    uint8_t of_code[16];
  };

  static consteval Levels levels() {
    Levels table{};
    for (int code = 0; code < 16; ++code) {
      table.of_code[code] =
          (kForm.codes == CodeKind::iq4 ? kIq4Levels : kTwiceE2m1)[code] + (1 << (kBits - 1));
    }
    return table;
  }

  CLEAVE_INLINE static Ints quad(const Tile& tile, int v, BlockPlace at, int quad) {
    constexpr int kLow = kForm.low_bits();
    constexpr int kHigh = kForm.high_bits();
    const std::byte* slices = at.block + kFactorBytes + vector_offset(tile, v, 4);
    const Ints low = plane<0, kLow>(slices, quad);
    if constexpr (kForm.codes == CodeKind::iq4 || kForm.codes == CodeKind::e2m1) {
      static constexpr Levels kLevels = levels();
      return look_up_bytes(kLevels.of_code, low);
    }
    if constexpr (kHigh > 0) return low | plane<kLow, kHigh>(slices, quad);
    return low;
  }

  CLEAVE_INLINE static Floats run_scale(const Tile& tile, int v, BlockPlace at) {
    const std::byte* scales = at.run + vector_offset(tile, v, kScaleBytes);
    if constexpr (kForm.scale == ScaleKind::f32) return load(scales);
    return kForm.scale == ScaleKind::f16 ? load_f16(scales) : load_bf16(scales);
  }

  CLEAVE_INLINE static Ints factors(const Tile& tile, int v, BlockPlace at, int which) {
    return load_int8(at.block + which * kPanelRows + vector_offset(tile, v, 1));
  }

  CLEAVE_INLINE static Floats scale(const Tile& tile, int v, BlockPlace at, int group) {
    const Floats base = run_scale(tile, v, at);
    if constexpr (kForm.factor == FactorKind::none) return base;
    const Ints bytes = factors(tile, v, at, group);
    if constexpr (kForm.factor == FactorKind::e4m3) return base * from_top_e4m3(shift_left(bytes, 24));
    return base * to_floats(kHasOffset && kGroups == 2 ? bytes & splat_int(15) : bytes);
  }

  CLEAVE_INLINE static Floats offset(const Tile& tile, int v, BlockPlace at, int group) {
    const Floats base = load_f16(at.run + kPanelRows * kScaleBytes + vector_offset(tile, v, 2));
    if constexpr (kForm.codes == CodeKind::zero_point) return -base * run_scale(tile, v, at);
    if constexpr (kForm.factor == FactorKind::none) return base;
    if constexpr (kGroups == 1) return base * to_floats(factors(tile, v, at, 1));
    return -base * to_floats(shift_right(factors(tile, v, at, group), 4) & splat_int(15));
  }
};

// A block is float scales[Groups][32]; float offsets[Groups][32], if it has them; and a slice for each quad.
template <int Bits, int Groups, bool HasOffset>
struct Expanded {
  static constexpr int kHeaderBytes = 0;
  static constexpr int kFactorBytes = (HasOffset ? 2 : 1) * Groups * kSliceBytes;
  static constexpr int kBlockBytes = kFactorBytes + kBlockQuads * kSliceBytes;
  static constexpr int kBlocks = 1;
  static constexpr int kGroups = Groups;
  static constexpr bool kHasOffset = HasOffset;
  static constexpr int kBits = Bits;
  static_assert(kBlockBytes <= kExpandedBlockBytes);

  CLEAVE_INLINE static Ints quad(const Tile& tile, int v, BlockPlace at, int quad) {
    return load_ints(at.block + kFactorBytes + quad * kSliceBytes + vector_offset(tile, v, 4));
  }

  CLEAVE_INLINE static Floats scale(const Tile& tile, int v, BlockPlace at, int group) {
    return load(at.block + group * kSliceBytes + vector_offset(tile, v, 4));
  }

  CLEAVE_INLINE static Floats offset(const Tile& tile, int v, BlockPlace at, int group) {
    return scale(tile, v, at, Groups + group);
  }
};

template <int Groups>
CLEAVE_INLINE int32_t group_centring(const InputBlock& input, int group) {
  if constexpr (Groups == 1) return input.centring;
  return group == 0 ? input.first_half_centring
                    : static_cast<int32_t>(int64_t{input.centring} - input.first_half_centring);
}

template <int Groups>
CLEAVE_INLINE float group_sum(const InputBlock& input, int group) {
  if constexpr (Groups == 1) return input.sum;
  return input.scale * (static_cast<float>(group_centring<Groups>(input, group)) / -128);
}

// Calls visit(place, index) for each block of 32 columns.
template <class Form, class Visit>
CLEAVE_INLINE void for_each_block(const std::byte* panel, int cols, const Visit& visit) {
  const size_t blocks = (cols + kBlockCols - 1) / kBlockCols;
  BlockPlace at{panel, panel};
  for (size_t index = 0; index < blocks; ++index, at.block += Form::kBlockBytes) {
    if (index % Form::kBlocks == 0) at = {at.block, at.block + Form::kHeaderBytes};
    visit(at, index);
  }
}

// Many tokens then share the work of unpacking. The codes and scales are the same, and so are the bits.
template <class From>
struct Expansion {
  using To = Expanded<CodeDot<From::kBits>::kBitsAsFast, From::kGroups, From::kHasOffset>;

  CLEAVE_INLINE static void store_factors(int v, BlockPlace at, std::byte* lanes) {
    CLEAVE_UNROLL for (int group = 0; group < From::kGroups; ++group) {
      store(lanes + group * kSliceBytes, From::scale({}, v, at, group));
      if constexpr (From::kHasOffset) {
        store(lanes + (From::kGroups + group) * kSliceBytes, From::offset({}, v, at, group));
      }
    }
  }

  static void expand(const std::byte* panel, int cols, std::byte* out) {
    constexpr uint32_t kRecentre = From::kHasOffset ? 0 : (1 << (To::kBits - 1)) - (1 << (From::kBits - 1));
    const Tile whole{};
    for_each_block<From>(panel, cols, [&](BlockPlace at, size_t index) CLEAVE_INLINE_LAMBDA {
      CLEAVE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        std::byte* lanes = out + index * To::kBlockBytes + v * sizeof(Floats);
        store_factors(v, at, lanes);
        CLEAVE_UNROLL for (int quad = 0; quad < kBlockQuads; ++quad) {
          const Ints codes = add_ints(From::quad(whole, v, at, quad), splat_int(0x01010101 * kRecentre));
          store(lanes + To::kFactorBytes + quad * kSliceBytes, from_bits(codes));
        }
      }
    });
  }
};

}  // namespace cleave::cpu::CLEAVE_ISA
