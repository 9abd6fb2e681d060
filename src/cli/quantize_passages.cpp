#include "cli/quantize_passages.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "base/error.h"
#include "base/strings.h"

namespace cleave {
namespace {

using quantize::Passage;

constexpr int kSampledLength = 128;
constexpr int kReadLength = 512;
constexpr size_t kMostBytesAToken = 32;

constexpr std::array kOpenings{"The river",        "In the year",     "def parse(",     "To cook",
                               "Question: Why do", "Dear neighbour,", "The proof that", "Once, a small",
                               "Researchers have", "SELECT name",     "La ville de",    "The court ruled",
                               "Step 1:",          "Our company",     "A cell divides", "She opened the"};

std::string read_start(const std::string& path, size_t bytes) {
  std::ifstream file(path, std::ios::binary);
  if (!file || std::filesystem::is_directory(path)) fail("--text: cannot read the file '{}'", path);
  std::string text(bytes, '\0');
  text.resize(file.read(text.data(), static_cast<std::streamsize>(bytes)).gcount());
  // The rest of a character that the cut has split.
  for (int i = 0; i < 3 && (file.peek() & 0xc0) == 0x80; ++i) text += static_cast<char>(file.get());
  drop_byte_order_mark(text);
  std::string clean;
  for (const char letter : text) {
    if (letter == '\n' && clean.ends_with('\r')) clean.pop_back();
    clean += letter;
  }
  return clean;
}

std::vector<Passage> read_passages(const std::string& path, int tokens, const Tokenizer& tokenizer,
                                   int length) {
  std::vector<TokenId> text;
  try {
    text = tokenizer.encode(read_start(path, kMostBytesAToken * tokens), false);
  } catch (const InvalidRequest&) {
    fail("--text: the file '{}' is not UTF-8", path);
  }
  if (text.empty()) fail("--text: the file '{}' is empty", path);
  const std::vector<TokenId> opening = tokenizer.encode("", true);
  std::vector<Passage> passages;
  for (auto next = text.begin(); next != text.end() && tokens > 0; tokens -= passages.back().length) {
    Passage& passage = passages.emplace_back(Passage{opening});
    while (next != text.end() && std::ssize(passage.tokens) < length) passage.tokens.push_back(*next++);
    passage.length = std::min({static_cast<int>(passage.tokens.size()), length, tokens});
  }
  return passages;
}

std::vector<Passage> open_passages(int tokens, const Tokenizer& tokenizer, int length) {
  std::vector<Passage> passages;
  for (; tokens > 0; tokens -= length) {
    passages.push_back(
        {tokenizer.encode(kOpenings[passages.size() % kOpenings.size()], true), std::min(length, tokens)});
  }
  return passages;
}

}  // namespace

std::vector<Passage> choose_passages(const std::string& file, int tokens, const Tokenizer& tokenizer,
                                     const ModelSpec& model) {
  std::vector<Passage> passages =
      file.empty() ? open_passages(tokens, tokenizer, std::min(kSampledLength, model.max_positions))
                   : read_passages(file, tokens, tokenizer, std::min(kReadLength, model.max_positions));
  for (Passage& passage : passages) {
    if (std::ssize(passage.tokens) > passage.length) passage.tokens.resize(passage.length);
    if (passage.tokens.empty() || std::ranges::max(passage.tokens) >= model.vocab_size) {
      fail("the text to compare on does not fit the model's vocabulary; give another with --text");
    }
  }
  return passages;
}

}  // namespace cleave
