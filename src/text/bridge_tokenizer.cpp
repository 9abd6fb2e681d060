#include "text/bridge_tokenizer.h"

#include <malloc.h>

#include <algorithm>

#include "base/error.h"
#include "text/detokenizer.h"
#include "text/gguf_tokenizer.h"

namespace cleave {
namespace {

std::string_view as_view(rust::Slice<const uint8_t> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

rust::Box<bridge::Tokenizer> load_inner(const TokenizerFiles& files) {
  try {
    return bridge::load_tokenizer(as_slice(files.tokenizer_json));
  } catch (const rust::Error& error) {
    fail("{}: cannot load the tokenizer: {}", files.origin, error.what());
  }
}

std::optional<std::string> named(const TokenNames& names, const std::string& name) {
  const auto found = names.find(name);
  return found == names.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

BridgeTokenizer::BridgeTokenizer(const TokenizerFiles& files, size_t vocab_size)
    : inner_(load_inner(files)),
      token_names_(files.names),
      named_tokens_{.bos = named(files.names, "bos_token"),
                    .eos = named(files.names, "eos_token"),
                    .pad = named(files.names, "pad_token")} {
  if (inner_->ordinary_size() > vocab_size) {
    fail("{}: the tokenizer has {} ids before its added tokens, but the model's vocab_size is {}",
         files.origin, inner_->ordinary_size(), vocab_size);
  }
  for (const std::string& spelling : files.end_tokens) {
    uint32_t id = 0;
    if (!inner_->find(spelling, id)) fail("{}: the end token '{}' is missing", files.origin, spelling);
    if (std::ranges::count(end_tokens_, id) == 0) end_tokens_.push_back(static_cast<TokenId>(id));
  }
}

std::vector<TokenId> BridgeTokenizer::encode(std::string_view text, bool add_special_tokens) const {
  try {
    const rust::Vec<uint32_t> ids = inner_->encode(as_slice(text), add_special_tokens);
    return {ids.data(), ids.data() + ids.size()};
  } catch (const rust::Error& error) {
    refuse("prompt", "cannot tokenize the text: {}", error.what());
  }
}

std::string BridgeTokenizer::decode(std::span<const TokenId> tokens, bool skip_special_tokens) const {
  return detokenize(*this, tokens, skip_special_tokens);
}

std::string_view BridgeTokenizer::token_bytes(TokenId token) const {
  return as_view(inner_->token_bytes(token));
}

std::string_view BridgeTokenizer::opening_bytes(TokenId token) const {
  return as_view(inner_->opening_bytes(token));
}

std::shared_ptr<const Tokenizer> load_tokenizer(const Checkpoint& checkpoint, size_t vocab_size) {
  auto tokenizer = std::make_shared<BridgeTokenizer>(checkpoint.format() == CheckpointFormat::gguf
                                                         ? read_gguf_tokenizer(checkpoint)
                                                         : read_tokenizer_files(checkpoint),
                                                     vocab_size);
  // Parsing a vocabulary frees several times what the tokenizer keeps, in pieces that malloc would hold on
  // to.
  malloc_trim(0);
  return tokenizer;
}

}  // namespace cleave
