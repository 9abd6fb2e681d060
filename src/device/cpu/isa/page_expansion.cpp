#include "device/cpu/isa/parts.h"

// From a CodedPage to the BF16 page that attention.cpp describes.
namespace cleave::cpu::CLEAVE_ISA {
namespace {

// Four codes in each lane become two pairs of BF16, `pair_gap` bytes apart.
template <CacheFormat Format>
CLEAVE_INLINE void expand_quads(const std::byte* codes, const Floats (&scales)[4], std::byte* out,
                                size_t pair_gap) {
  const Ints quads = load_ints(codes);
  Ints rounded[4];
  CLEAVE_UNROLL for (int i = 0; i < 4; ++i) {
    const Ints top = shift_left(quads, 24 - 8 * i);
    const Floats levels = Format == CacheFormat::fp8 ? from_top_e4m3(top) : to_floats(shift_right(top, 24));
    rounded[i] = add_ints(bits_of(levels * scales[i]), splat_int(0x8000));
  }
  CLEAVE_UNROLL for (int pair = 0; pair < 2; ++pair) {
    store(out + pair * pair_gap, from_bits(high_halves(rounded[2 * pair], rounded[2 * pair + 1])));
  }
}

template <CacheFormat Format>
void expand(const CodedPage& layout, const std::byte* page, const std::byte* next, std::byte* out) {
  constexpr size_t kKeyStep = size_t{4} * kPageTokens;
  const size_t value_step = size_t{4} * layout.padded_head;
  for (int first = 0; first < layout.padded_head; first += kCacheBlockValues) {
    const int end = lesser(layout.padded_head, first + kCacheBlockValues);
    const size_t scales_at = sizeof(uint16_t) * (first / kCacheBlockValues) * kPageTokens;
    float value_scales[kPageTokens];
    for (int slot = 0; slot < kPageTokens; slot += kLanes) {
      const size_t scale_at = scales_at + sizeof(uint16_t) * slot;
      __builtin_prefetch(next + layout.key_scales + scale_at, 0, 2);
      __builtin_prefetch(next + layout.value_scales + scale_at, 0, 2);
      store(value_scales + slot, load_bf16(page + layout.value_scales + scale_at));
      const Floats scale = load_bf16(page + layout.key_scales + scale_at);
      for (int quad = first / 4; quad < end / 4; ++quad) {
        const size_t at = quad * kKeyStep + 4 * slot;
        __builtin_prefetch(next + at, 0, 2);
        expand_quads<Format>(page + at, {scale, scale, scale, scale}, out + quad * kKeyStep + at, kKeyStep);
      }
    }
    for (int slot = 0; slot < kPageTokens; slot += 4) {
      const float* scale = value_scales + slot;
      const Floats scales[4] = {splat(scale[0]), splat(scale[1]), splat(scale[2]), splat(scale[3])};
      const size_t row = layout.value_codes + slot / 4 * value_step;
      for (int i = first; i < end; i += kLanes) {
        __builtin_prefetch(next + row + 4 * i, 0, 2);
        expand_quads<Format>(page + row + 4 * i, scales, out + 2 * row + 4 * i, value_step);
      }
    }
  }
}

}  // namespace

void expand_page(const CodedPage& layout, const std::byte* page, const std::byte* next, std::byte* out) {
  (layout.format == CacheFormat::fp8 ? expand<CacheFormat::fp8> : expand<CacheFormat::q8_0>)(layout, page,
                                                                                             next, out);
}

}  // namespace cleave::cpu::CLEAVE_ISA
