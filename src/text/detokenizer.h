#pragma once

#include <memory>
#include <span>
#include <string>

#include "text/tokenizer.h"

namespace cleave {

// Turns a stream of tokens into valid UTF-8, in constant time per token. Bytes that form no character
// become U+FFFD, as with Python's errors="replace".
class Detokenizer {
 public:
  virtual ~Detokenizer() = default;

  // The text that this token completes; empty while a character is unfinished.
  virtual std::string push(TokenId token) = 0;

  // U+FFFD for an unfinished character, otherwise nothing.
  virtual std::string finish() = 0;
};

// The text continues `context`, which decides for instance whether a leading space is kept.
std::unique_ptr<Detokenizer> make_detokenizer(std::shared_ptr<const Tokenizer> tokenizer,
                                              std::span<const TokenId> context, bool skip_special_tokens);

// All that a Detokenizer with no context gives for `tokens`.
std::string detokenize(const Tokenizer& tokenizer, std::span<const TokenId> tokens, bool skip_special_tokens);

}  // namespace cleave
