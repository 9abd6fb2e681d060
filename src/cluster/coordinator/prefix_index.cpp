#include "cluster/coordinator/prefix_index.h"

#include <xxhash.h>

#include <algorithm>
#include <utility>

#include "plan/state_spec.h"

namespace cleave {

std::vector<uint64_t> page_hashes(const std::string& scope, std::span<const TokenId> tokens) {
  std::vector<uint64_t> hashes;
  uint64_t hash = XXH3_64bits(scope.data(), scope.size());
  for (; tokens.size() >= kPageTokens; tokens = tokens.subspan(kPageTokens)) {
    hash = XXH3_64bits_withSeed(tokens.data(), kPageTokens * sizeof(TokenId), hash);
    hashes.push_back(hash);
  }
  return hashes;
}

void PrefixIndex::note(std::span<const uint64_t> hashes) {
  if (2 * newer_.size() >= pages_) older_ = std::exchange(newer_, {});
  newer_.insert(hashes.begin(), hashes.end());
}

int PrefixIndex::known_tokens(std::span<const uint64_t> hashes) const {
  const auto unknown = std::ranges::find_if(
      hashes, [&](uint64_t hash) { return !newer_.contains(hash) && !older_.contains(hash); });
  return static_cast<int>(unknown - hashes.begin()) * kPageTokens;
}

}  // namespace cleave
