#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace cleave::comm {

using Digest = std::array<uint8_t, 32>;

// HMAC-SHA-256.
Digest keyed_digest(std::string_view key, std::string_view text);

std::string to_hex(std::string_view bytes);
std::string from_hex(const std::string& hex);  // empty if it is not hexadecimal

template <size_t N>
std::string_view as_text(const std::array<uint8_t, N>& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), N};
}

}  // namespace cleave::comm
