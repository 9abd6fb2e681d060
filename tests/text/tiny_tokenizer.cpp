#include "text/tiny_tokenizer.h"

#include <nlohmann/json.hpp>

namespace cleave {

std::shared_ptr<const Tokenizer> tiny_tokenizer(const std::string& changes) {
  std::string tokens;
  std::string types;
  for (int byte = 0; byte < 256; ++byte) {
    tokens += fmt::format("\"<0x{:02X}>\", ", byte);
    types += "6, ";
  }
  Json metadata = parse_json(fmt::format(
      R"({{"tokenizer.ggml.model": "llama", "tokenizer.ggml.bos_token_id": 256, "tokenizer.ggml.eos_token_id": 257,
           "tokenizer.ggml.tokens": [{} "<s>", "<|end|>", "<|user|>", "</think>", "    ", "▁", "h", "i", "hi", "▁hi"],
           "tokenizer.ggml.token_type": [{} 3, 3, 3, 4, 4, 1, 1, 1, 1, 1]}})",
      tokens, types));
  metadata.merge_patch(parse_json(changes));
  return load_tokenizer(TextCheckpoint(&metadata));
}

std::vector<TokenId> byte_tokens(const std::string& bytes) {
  std::vector<TokenId> tokens;
  tokens.reserve(bytes.size());
  for (const char byte : bytes) tokens.push_back(static_cast<uint8_t>(byte));
  return tokens;
}

}  // namespace cleave
