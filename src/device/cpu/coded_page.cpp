#include "device/cpu/coded_page.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/numbers.h"

namespace cleave::cpu {

CodedPage coded_page(CacheFormat format, int head_size) {
  const int padded_head = round_up(head_size, 16);
  const size_t codes = size_t{kPageTokens} * padded_head;
  const size_t scales = sizeof(uint16_t) * kPageTokens * ceil_div(padded_head, kCacheBlockValues);
  return {format, padded_head, codes, 2 * codes, 2 * codes + scales};
}

void store_coded(const CodedPage& layout, const float* key, const float* value, int head_size, int slot,
                 std::byte* page) {
  std::byte* values = page + layout.value_codes + size_t{4} * (slot / 4) * layout.padded_head + slot % 4;
  for (int first = 0; first < head_size; first += kCacheBlockValues) {
    const int count = std::min(kCacheBlockValues, head_size - first);
    const size_t scale_at = sizeof(uint16_t) * (first / kCacheBlockValues * kPageTokens + slot);
    std::array<uint8_t, kCacheBlockValues> codes{};
    uint16_t scale = encode_cache_block(layout.format, key + first, count, codes.data());
    std::memcpy(page + layout.key_scales + scale_at, &scale, sizeof scale);
    for (int i = 0; i < count; i += 4) std::memcpy(page + (first + i) * kPageTokens + 4 * slot, &codes[i], 4);

    scale = encode_cache_block(layout.format, value + first, count, codes.data());
    std::memcpy(page + layout.value_scales + scale_at, &scale, sizeof scale);
    for (int i = 0; i < count; ++i) values[4 * (first + i)] = std::byte{codes[i]};
  }
}

}  // namespace cleave::cpu
