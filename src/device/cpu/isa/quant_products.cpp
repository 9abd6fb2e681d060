#include "device/cpu/isa/parts.h"
#include "device/cpu/isa/quant_forms.h"

#if defined(__ARM_FEATURE_MATMUL_INT8)
#include "device/cpu/isa/pair_products.h"
#endif

// Products of integer codes and 8-bit activations.
namespace cleave::cpu::CLEAVE_ISA {
namespace {

// NEON keeps each token's activations in a register, where x86 broadcasts them from memory.
constexpr int kWideTokens = kRegisters == 32 && kLanes > 4 ? 6 : 4;

template <class Form, int MaxTokens, int MaxStreams>
struct QuantProduct {
  static constexpr int kGroupQuads = kBlockQuads / Form::kGroups;
  using Dot = CodeDot<Form::kBits>;

  static constexpr int kMaxTokens = MaxTokens;

  static constexpr int vectors(int tokens) {
    return lesser(tokens == 1                 ? kRegisters / 4
                  : tokens <= kRegisters / 16 ? 4
                                              : 2,
                  MaxStreams * kPanelVectors);
  }

  CLEAVE_INLINE static Ints centring(const InputBlock& input, int group) {
    if constexpr (Form::kHasOffset || Dot::kRemovesCentring) return splat_int(0);
    const Ints full = splat_int(group_centring<Form::kGroups>(input, group));
    return Form::kBits == 8 ? full : shift_right(full, 8 - Form::kBits);
  }

  template <int Tokens, int Vectors>
  CLEAVE_INLINE static void add_group(const Tile& tile, BlockPlace at, int group,
                                      const InputBlock* const (&inputs)[Tokens],
                                      Floats (&sums)[Tokens][Vectors]) {
    Ints dots[Tokens][Vectors];
    CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) {
      CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v] = Dot::start(centring(*inputs[t], group));
    }
    CLEAVE_UNROLL for (int quad = group * kGroupQuads; quad < (group + 1) * kGroupQuads; ++quad) {
      typename Dot::Codes codes[Vectors];
      CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) codes[v] = Dot::codes(Form::quad(tile, v, at, quad));
      CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) {
        const auto input = input_quad(inputs[t]->codes, quad);
        CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v] = Dot::add(dots[t][v], codes[v], input);
      }
    }
    Floats scales[Vectors];
    CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) scales[v] = Form::scale(tile, v, at, group);
    CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) {
      const Floats scale = splat(inputs[t]->scale);
      CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats dot = to_floats(Dot::finish(dots[t][v], centring(*inputs[t], group)));
        sums[t][v] = fma(dot, scales[v] * scale, sums[t][v]);
      }
    }
    if constexpr (Form::kHasOffset) {
      Floats offsets[Vectors];
      CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) offsets[v] = Form::offset(tile, v, at, group);
      CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) {
        const Floats sum = splat(group_sum<Form::kGroups>(*inputs[t], group));
        CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = fma(offsets[v], sum, sums[t][v]);
      }
    }
  }

  template <int Tokens, int Vectors>
  [[gnu::noinline]] static void run(const Tile& given) {
    Tile tile = given;
    if constexpr (Vectors >= kPanelVectors) tile.first_vector = 0;
    const InputBlock* rows[Tokens];
    Floats sums[Tokens][Vectors];
    CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) {
      rows[t] = reinterpret_cast<const InputBlock*>(tile.inputs[t]);
      CLEAVE_UNROLL for (int v = 0; v < Vectors; ++v) sums[t][v] = splat(0);
    }
    for_each_block<Form>(tile.panel, tile.cols, [&](BlockPlace at, size_t index) CLEAVE_INLINE_LAMBDA {
      prefetch_block<Vectors>(tile);
      const InputBlock* inputs[Tokens];
      CLEAVE_UNROLL for (int t = 0; t < Tokens; ++t) inputs[t] = rows[t] + index;
      CLEAVE_UNROLL for (int group = 0; group < Form::kGroups; ++group)
          add_group(tile, at, group, inputs, sums);
    });
    store_tile(tile, sums);
  }
};

template <DType Type>
void multiply_quantized(const Product& product) {
  using Form = Packed<Type>;
#if defined(__ARM_FEATURE_MATMUL_INT8)
  if (product.tokens < product.tuning->expand_from_tokens) {
    multiply<QuantProduct<Form, 4, kMaxStreams>>(product);
  } else {
    multiply<PairProduct<typename Expansion<Form>::To>>(product, expand_for_pairs<Form>);
  }
#else
  if constexpr (Type == DType::Q8_0) {
    multiply<QuantProduct<Form, kWideTokens, kMaxStreams>>(product);
  } else if (product.tokens < product.tuning->expand_from_tokens) {
    multiply<QuantProduct<Form, 4, kMaxStreams>>(product);
  } else {
    using Wide = Expansion<Form>;
    multiply<QuantProduct<typename Wide::To, kWideTokens, 1>>(product, Wide::expand);
  }
#endif
}

template <int Index = 0>
void add_products(Kernels& kernels) {
  constexpr auto kType = static_cast<DType>(Index);
  if constexpr (is_quantized(kType) && quant_scheme(kType).codes != CodeKind::e4m3) {
    kernels.products[Index] = {{quantize_input, sizeof(InputBlock)}, multiply_quantized<kType>};
  }
  if constexpr (Index + 1 < kDTypes.size()) add_products<Index + 1>(kernels);
}

}  // namespace

void add_quant_products(Kernels& kernels) { add_products(kernels); }

}  // namespace cleave::cpu::CLEAVE_ISA
