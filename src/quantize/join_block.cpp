#include <cstring>

#include "quantize/gguf_blocks.h"

namespace cleave::quantize {
namespace {

// Appends a block's fields in the order in which its type stores them.
class BlockWriter {
 public:
  BlockWriter(const QuantBlock& block, std::byte* out) : block_(block), out_(out) {}

  void small(int bits, bool has_offset) {
    scale();
    if (has_offset) put(block_.offset_f16);
    if (bits == 8) return bytes<32>([&](int i) { return block_.codes[i] ^ 0x80; });
    if (bits == 5) {
      uint32_t fifth_bits = 0;
      for (int i = 0; i < 32; ++i) fifth_bits |= static_cast<uint32_t>(block_.codes[i] >> 4) << i;
      put(fifth_bits);
    }
    nibbles<16>(32);
  }

  void q2_k() {
    bytes<16>([&](int g) { return block_.factors[g] | minimum(g) << 4; });
    bit_pairs(0);
    scale();
    put(block_.offset_f16);
  }

  void q3_k() {
    single_bits(2);
    bit_pairs(0);
    bytes<8>([&](int g) { return (biased(g) & 15) | biased(g + 8) << 4; });
    bytes<4>([&](int g) { return gather(4, 2, [&](int part) { return biased(4 * part + g) >> 4; }); });
    scale();
  }

  void q4_q5_k(int bits) {
    scale();
    put(block_.offset_f16);
    bytes<4>([&](int g) { return block_.factors[g] | block_.factors[4 + g] >> 4 << 6; });
    bytes<4>([&](int g) { return minimum(g) | minimum(4 + g) >> 4 << 6; });
    bytes<4>([&](int g) { return (block_.factors[4 + g] & 15) | minimum(4 + g) << 4; });
    if (bits == 5) single_bits(4);
    nibbles<32>(256);
  }

  void q6_k() {
    nibbles<64>(256);
    bit_pairs(4);
    put(block_.factors);
    scale();
  }

  void iq4_xs() {
    scale();
    put(static_cast<uint16_t>(gather(8, 2, [&](int g) { return biased(g) >> 4; })));
    put(gather(8, 4, [&](int g) { return biased(g); }));
    nibbles<16>(256);
  }

  // The scale is half of the stored power of two, since the levels are doubled.
  void mxfp4() {
    put(static_cast<uint8_t>((block_.scale_bits >> 7) + 1));
    nibbles<16>(32);
  }

 private:
  // The low `bits` of each part, the first lowest.
  template <class Part>
  static uint32_t gather(int parts, int bits, const Part& part) {
    uint32_t word = 0;
    for (int i = 0; i < parts; ++i) word |= static_cast<uint32_t>(part(i) & ((1 << bits) - 1)) << i * bits;
    return word;
  }

  template <class Value>
  void put(const Value& value) {
    std::memcpy(out_, &value, sizeof value);
    out_ += sizeof value;
  }

  template <int Count, class Byte>
  void bytes(const Byte& byte) {
    std::array<uint8_t, Count> all;
    for (int i = 0; i < Count; ++i) all[i] = static_cast<uint8_t>(byte(i));
    put(all);
  }

  void scale() { put(static_cast<uint16_t>(block_.scale_bits)); }
  int minimum(int group) const { return -block_.offset_factors[group]; }
  int biased(int group) const { return (block_.factors[group] + 32) & 63; }

  template <int Run>
  void nibbles(int values) {
    for (int first = 0; first < values; first += 2 * Run) {
      bytes<Run>([&](int i) { return (block_.codes[first + i] & 15) | block_.codes[first + Run + i] << 4; });
    }
  }

  void bit_pairs(int shift) {
    for (const int half : {0, 128}) {
      bytes<32>([&](int i) {
        return gather(4, 2, [&](int part) { return block_.codes[half + 32 * part + i] >> shift; });
      });
    }
  }

  void single_bits(int shift) {
    bytes<32>([&](int i) { return gather(8, 1, [&](int g) { return block_.codes[32 * g + i] >> shift; }); });
  }

  const QuantBlock& block_;
  std::byte* out_;
};

}  // namespace

void join_block(DType dtype, const QuantBlock& block, std::byte* stored) {
  const QuantScheme scheme = quant_scheme(dtype);
  BlockWriter writer(block, stored);
  switch (dtype) {
    case DType::Q2_K:
      return writer.q2_k();
    case DType::Q3_K:
      return writer.q3_k();
    case DType::Q4_K:
    case DType::Q5_K:
      return writer.q4_q5_k(scheme.bits);
    case DType::Q6_K:
      return writer.q6_k();
    case DType::IQ4_XS:
      return writer.iq4_xs();
    case DType::MXFP4:
      return writer.mxfp4();
    default:
      return writer.small(scheme.bits, scheme.codes == CodeKind::offset);
  }
}

}  // namespace cleave::quantize
