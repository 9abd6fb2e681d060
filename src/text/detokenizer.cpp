#include "text/detokenizer.h"

#include <cstdint>
#include <string_view>
#include <utility>

namespace cleave {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

// 0 if no character starts with this byte.
size_t character_length(uint8_t first) {
  if (first < 0x80) return 1;
  if (first < 0xC2 || first > 0xF4) return 0;
  if (first < 0xE0) return 2;
  return first < 0xF0 ? 3 : 4;
}

// The limits on a second byte rule out overlong forms, surrogates and code points past U+10FFFF.
bool continues(std::string_view unfinished, uint8_t byte) {
  if (byte < 0x80 || byte > 0xBF) return false;
  if (unfinished == "\xE0") return byte >= 0xA0;
  if (unfinished == "\xED") return byte < 0xA0;
  if (unfinished == "\xF0") return byte >= 0x90;
  if (unfinished == "\xF4") return byte < 0x90;
  return true;
}

class TextStream {
 public:
  TextStream(const Tokenizer& tokenizer, bool skip_special_tokens)
      : tokenizer_(tokenizer), skip_special_tokens_(skip_special_tokens) {}

  // Leaves the stream as it would be after `context`, of which only the last three bytes can matter.
  void follow(std::span<const TokenId> context) {
    std::string tail;
    for (auto token = context.rbegin(); token != context.rend() && tail.size() < 3; ++token) {
      if (shows(*token)) tail.insert(0, tokenizer_.token_bytes(*token));
    }
    opened_ = !tail.empty();
    std::string ignored;
    for (const char byte : tail) push_byte(byte, ignored);
  }

  void push(TokenId token, std::string& text) {
    if (!shows(token)) return;
    for (const char byte : opened_ ? tokenizer_.token_bytes(token) : tokenizer_.opening_bytes(token)) {
      push_byte(byte, text);
    }
    opened_ = true;
  }

  void finish(std::string& text) {
    if (!unfinished_.empty()) text += kReplacement;
    unfinished_.clear();
  }

 private:
  bool shows(TokenId token) const {
    return !(skip_special_tokens_ && tokenizer_.is_special(token)) && !tokenizer_.token_bytes(token).empty();
  }

  void push_byte(char byte, std::string& text) {
    if (!continues(unfinished_, byte)) finish(text);
    unfinished_ += byte;
    const size_t length = character_length(unfinished_.front());
    if (length == 0) {
      finish(text);
    } else if (length == unfinished_.size()) {
      text += unfinished_;
      unfinished_.clear();
    }
  }

  const Tokenizer& tokenizer_;
  bool skip_special_tokens_;
  bool opened_ = false;
  std::string unfinished_;
};

class StreamDetokenizer final : public Detokenizer {
 public:
  StreamDetokenizer(std::shared_ptr<const Tokenizer> tokenizer, std::span<const TokenId> context,
                    bool skip_special_tokens)
      : tokenizer_(std::move(tokenizer)), stream_(*tokenizer_, skip_special_tokens) {
    stream_.follow(context);
  }

  std::string push(TokenId token) override {
    std::string text;
    stream_.push(token, text);
    return text;
  }

  std::string finish() override {
    std::string text;
    stream_.finish(text);
    return text;
  }

 private:
  std::shared_ptr<const Tokenizer> tokenizer_;
  TextStream stream_;
};

}  // namespace

std::unique_ptr<Detokenizer> make_detokenizer(std::shared_ptr<const Tokenizer> tokenizer,
                                              std::span<const TokenId> context, bool skip_special_tokens) {
  return std::make_unique<StreamDetokenizer>(std::move(tokenizer), context, skip_special_tokens);
}

std::string detokenize(const Tokenizer& tokenizer, std::span<const TokenId> tokens,
                       bool skip_special_tokens) {
  TextStream stream(tokenizer, skip_special_tokens);
  std::string text;
  for (const TokenId token : tokens) stream.push(token, text);
  stream.finish(text);
  return text;
}

}  // namespace cleave
