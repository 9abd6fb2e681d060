#include "comm/crypto.h"

#include <fmt/format.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include "base/error.h"
#include "comm/channel.h"

namespace cleave {

std::string random_bytes(size_t count) {
  std::string bytes(count, '\0');
  if (RAND_bytes_ex(nullptr, reinterpret_cast<uint8_t*>(bytes.data()), count, 0) != 1) {
    fail("the system gave no random bytes");
  }
  return bytes;
}

namespace comm {

Digest keyed_digest(std::string_view key, std::string_view text) {
  Digest digest{};
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
           reinterpret_cast<const uint8_t*>(text.data()), text.size(), digest.data(), nullptr) == nullptr) {
    fail("OpenSSL offers no HMAC-SHA-256");
  }
  return digest;
}

std::string to_hex(std::string_view bytes) {
  const auto* first = reinterpret_cast<const uint8_t*>(bytes.data());
  return fmt::format("{:02x}", fmt::join(first, first + bytes.size(), ""));
}

std::string from_hex(const std::string& hex) {
  std::string bytes(hex.size() / 2, '\0');
  auto* out = reinterpret_cast<uint8_t*>(bytes.data());
  return OPENSSL_hexstr2buf_ex(out, bytes.size(), nullptr, hex.c_str(), '\0') == 1 ? bytes : "";
}

}  // namespace comm
}  // namespace cleave
