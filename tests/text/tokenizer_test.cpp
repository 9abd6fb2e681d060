#include "text/tokenizer.h"

#include <gtest/gtest.h>

#include <random>

#include "text/detokenizer.h"
#include "text/tiny_tokenizer.h"

namespace cleave {
namespace {

using Tokens = std::vector<TokenId>;

constexpr const char* kLetters = R"({
  "truncation": {"max_length": 1, "direction": "Right", "strategy": "LongestFirst", "stride": 0},
  "padding": {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "a"},
  "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "c": 5}, "merges": []}})";

std::shared_ptr<const Tokenizer> from_files(Files files) {
  files.emplace("tokenizer.json", kLetters);
  return load_tokenizer(TextCheckpoint(std::move(files)));
}

TEST(Tokenizer, IgnoresSavedTruncationAndPadding) {
  EXPECT_EQ(from_files({})->encode("abc", true), (Tokens{0, 1, 5}));
}

TEST(Tokenizer, HasNoBytesForIdsThatItLacks) {
  const auto tokenizer = from_files({});
  EXPECT_EQ(tokenizer->size(), 6);
  for (const TokenId id : {-1, 3, 6, 1 << 30}) EXPECT_EQ(tokenizer->decode(Tokens{id}, false), "") << id;
}

TEST(Tokenizer, ReadsAFileWithAByteOrderMark) {
  EXPECT_EQ(from_files({{"tokenizer.json", std::string("\xEF\xBB\xBF") + kLetters}})->size(), 6);
}

TEST(Tokenizer, TakesNamedTokensFromEitherFile) {
  const std::string older = R"({"eos_token": {"content": "b"}, "pad_token": "c"})";
  const auto old_style =
      from_files({{"tokenizer_config.json", R"({"eos_token": "a"})"}, {"special_tokens_map.json", older}});
  EXPECT_EQ(old_style->end_tokens(), Tokens{1});
  const auto new_style =
      from_files({{"tokenizer_config.json", R"({"eos_token": "a", "added_tokens_decoder": {}})"},
                  {"special_tokens_map.json", older}});
  EXPECT_EQ(new_style->end_tokens(), Tokens{0});
  EXPECT_EQ(new_style->named_tokens().pad, "c");
  EXPECT_EQ(new_style->named_tokens().bos, std::nullopt);
}

TEST(Tokenizer, NamesTheFileAndCauseOfAFault) {
  EXPECT_ERROR(load_tokenizer(TextCheckpoint(Files{})), "model/tokenizer.json is missing");
  EXPECT_ERROR(from_files({{"tokenizer.json", "{\"model\": {"}}), "model/tokenizer.json: cannot load");
  EXPECT_ERROR(from_files({{"tokenizer.json", std::string(100000, '[')}}), "recursion limit");
  EXPECT_ERROR(from_files({{"tokenizer.json", R"({"model": {"vocab": {"a": 4000000000}, "merges": []}})"}}),
               "above the limit");
  EXPECT_ERROR(from_files({{"tokenizer_config.json", "[]"}}), "model/tokenizer_config.json: expected");
  EXPECT_ERROR(from_files({{"tokenizer_config.json", R"({"eos_token": "z"})"}}),
               "the end token 'z' is missing");
}

TEST(Tokenizer, SurvivesAPanicInTheLibrary) {
  // Its Strip decoder indexes before the start of a token that is shorter than `stop`.
  EXPECT_ERROR(from_files({{"tokenizer.json", R"({"model": {"vocab": {"a": 0}, "merges": []},
                            "decoder": {"type": "Strip", "content": "a", "start": 0, "stop": 5}})"}}),
               "internal failure");
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  EXPECT_THROW(tiny_tokenizer()->encode("a\xFF", false), InvalidRequest);
}

TEST(GgufTokenizer, FollowsItsFlags) {
  EXPECT_EQ(tiny_tokenizer()->encode("hi hi!", true), (Tokens{kBos, kSpaceHi, kSpaceHi, '!'}));
  EXPECT_EQ(tiny_tokenizer()->encode("hi", false), Tokens{kSpaceHi});
  const auto changed =
      tiny_tokenizer(R"({"tokenizer.ggml.add_bos_token": false, "tokenizer.ggml.add_eos_token": true,
                                          "tokenizer.ggml.add_space_prefix": false})");
  EXPECT_EQ(changed->encode("hi", true), (Tokens{kHi, kEnd}));
  EXPECT_EQ(changed->decode(Tokens{kSpaceHi}, false), " hi");
}

TEST(GgufTokenizer, CollectsEndTokensOnce) {
  const auto tokenizer =
      tiny_tokenizer(R"({"tokenizer.ggml.eot_token_id": 258, "tokenizer.ggml.eom_token_id": 257,
                                            "tokenizer.ggml.padding_token_id": 4294967295})");
  EXPECT_EQ(tokenizer->end_tokens(), (Tokens{kEnd, kUser}));
  EXPECT_EQ(tokenizer->named_tokens().eos, "<|end|>");
  EXPECT_EQ(tokenizer->named_tokens().pad, std::nullopt);
}

TEST(GgufTokenizer, NamesTheKeyAtFault) {
  EXPECT_ERROR(tiny_tokenizer(R"({"tokenizer.ggml.model": "rwkv"})"), "model: the tokenizer 'rwkv'");
  EXPECT_ERROR(tiny_tokenizer(R"({"tokenizer.ggml.model": "gpt2"})"), "tokenizer.ggml.pre is missing");
  EXPECT_ERROR(tiny_tokenizer(R"({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "viking"})"),
               "the pre-tokenizer 'viking'");
  EXPECT_ERROR(tiny_tokenizer(R"({"tokenizer.ggml.tokens": null})"), "tokens is missing");
  EXPECT_ERROR(tiny_tokenizer(R"({"tokenizer.ggml.tokens": [1]})"), "tokens must list strings");
  EXPECT_ERROR(tiny_tokenizer(R"({"tokenizer.ggml.scores": [0]})"), "scores must list one number");
  EXPECT_ERROR(tiny_tokenizer(R"({"tokenizer.ggml.eos_token_id": 266})"), "eos_token_id is outside");
  EXPECT_ERROR(tiny_tokenizer(R"({"tokenizer.ggml.add_bos_token": "no"})"),
               "add_bos_token has the wrong type");
}

TEST(Detokenizer, HoldsBackAnUnfinishedCharacter) {
  const auto tokenizer = tiny_tokenizer();
  const Tokens tokens = byte_tokens("a🦩𠮷");
  const std::vector<std::string> texts{"a", "a�", "a�", "a�", "a🦩", "a🦩�", "a🦩�", "a🦩�", "a🦩𠮷"};
  for (size_t count = 1; count <= tokens.size(); ++count) {
    const auto stream = make_detokenizer(tokenizer, {}, true);
    std::string text;
    for (size_t i = 0; i < count; ++i) text += stream->push(tokens[i]);
    EXPECT_EQ(text.find("�"), std::string::npos);
    EXPECT_EQ(text + stream->finish(), texts[count - 1]);
    EXPECT_EQ(tokenizer->decode(std::span(tokens).first(count), true), texts[count - 1]);
  }
  EXPECT_EQ(tokenizer->token_bytes(tokens[1]), "\xF0");
}

TEST(Detokenizer, DropsALeadingSpaceOnlyAtTheStartOfAText) {
  const auto tokenizer = tiny_tokenizer();
  EXPECT_EQ(make_detokenizer(tokenizer, {}, true)->push(kSpaceHi), "hi");
  EXPECT_EQ(make_detokenizer(tokenizer, Tokens{kBos}, true)->push(kSpaceHi), "hi");
  EXPECT_EQ(make_detokenizer(tokenizer, Tokens{kHi, kEnd}, true)->push(kSpaceHi), " hi");
  EXPECT_EQ(tokenizer->token_bytes(kSpaceHi), " hi");
}

TEST(Detokenizer, SkipsSpecialTokensButNotMarkers) {
  const Tokens tokens{kHi, kThinkEnd, kEnd};
  EXPECT_EQ(tiny_tokenizer()->decode(tokens, true), "hi</think>");
  EXPECT_EQ(tiny_tokenizer()->decode(tokens, false), "hi</think><|end|>");
}

TEST(Detokenizer, ContinuesAnyContextAsOneStreamWould) {
  const auto tokenizer = tiny_tokenizer();
  const Tokens choices{'a', 0x80, 0x9F, 0xA9, 0xC3, 0xE0, 0xED, 0xF0, 0xF4, 0xFF, kEnd, kSpaceHi, 9999};
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    Tokens tokens(8);
    for (TokenId& token : tokens) token = choices[random() % choices.size()];
    const size_t cut = random() % tokens.size();
    const bool skip = round % 2 == 0;
    const auto whole = make_detokenizer(tokenizer, {}, skip);
    const auto resumed = make_detokenizer(tokenizer, std::span(tokens).first(cut), skip);
    for (size_t i = 0; i < tokens.size(); ++i) {
      const std::string text = whole->push(tokens[i]);
      ASSERT_EQ(i < cut ? text : resumed->push(tokens[i]), text) << testing::PrintToString(tokens) << cut;
    }
    ASSERT_EQ(resumed->finish(), whole->finish());
  }
}

}  // namespace
}  // namespace cleave
