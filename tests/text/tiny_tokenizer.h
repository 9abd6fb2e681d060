#pragma once

#include <memory>
#include <string>
#include <vector>

#include "text/text_checkpoint.h"
#include "text/tokenizer.h"

namespace cleave {

// Ids below 256 are the bytes; these follow.
enum TinyToken : TokenId { kBos = 256, kEnd, kUser, kThinkEnd, kSpaces, kSpace, kH, kI, kHi, kSpaceHi };

// A SentencePiece vocabulary as GGUF metadata, in which `changes`, a JSON object, replaces or removes keys.
std::shared_ptr<const Tokenizer> tiny_tokenizer(const std::string& changes = "{}");

std::vector<TokenId> byte_tokens(const std::string& bytes);

// The message of the Error that `action` throws.
template <class Action>
std::string error_of(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace cleave

#define EXPECT_ERROR(statement, part) \
  EXPECT_PRED_FORMAT2(testing::IsSubstring, part, error_of([&] { statement; }))
