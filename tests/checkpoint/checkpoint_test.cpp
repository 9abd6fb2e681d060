#include "checkpoint/checkpoint.h"

#include <unistd.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "checkpoint/expect_error.h"
#include "checkpoint/file_writers.h"
#include "checkpoint/gguf.h"
#include "checkpoint/safetensors.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;
using Floats = std::vector<float>;

TensorTable parse_safetensors(const std::string& bytes) {
  return read_safetensors(memory_source("x.st", bytes));
}

Floats read_pair(const Checkpoint& checkpoint, const std::string& name) {
  return checkpoint.find({1, 2, {{name, {2}}}}).read_floats();
}

TEST(Safetensors, EveryTruncationAndAnyExtraByteIsRefused) {
  const std::string file = safetensors_file({{"a", {2, 3}}, {"empty", {0}}, {"scalar", {}}});
  EXPECT_EQ(parse_safetensors(file).size(), 3);
  for (size_t size = 0; size < file.size(); ++size) {
    expect_error([&] { parse_safetensors(file.substr(0, size)); }, {"x.st", "truncated"});
  }
  expect_error([&] { parse_safetensors(file + "?"); }, {"x.st", "1 of its bytes belong to no tensor"});
}

TEST(Safetensors, AnInconsistentHeaderIsRefused) {
  const auto refused = [](std::string_view header, std::string_view cause) {
    expect_error([&] { parse_safetensors(with_length(header) + std::string(8, '\0')); }, {"x.st", cause});
  };
  refused("{", "invalid JSON");
  refused("[]", "expected a JSON object");
  refused(R"({"a": 1})", "a has no dtype");
  refused(R"({"a": {"dtype": "F32", "shape": [-2], "data_offsets": [0, 8]}})", "no valid shape");
  refused(R"({"a": {"dtype": "F32", "shape": [2], "data_offsets": [8, 0]}})", "no valid data_offsets");
  refused(R"({"a": {"dtype": "F16", "shape": [2], "data_offsets": [0, 8]}})", "call for 4");
  refused(R"({"a": {"dtype": "F32", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]}})",
          "impossible shape");
  refused(R"({"a": {"dtype": "U8", "shape": [], "data_offsets": [0, 9223372036854775807]}})", "truncated");
  refused(R"({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
              "b": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}})",
          "a and b overlap");
  expect_error([] { parse_safetensors("<!DOCTYPE html>"); }, {"not a safetensors file"});
}

TEST(Gguf, ReadsEveryKindOfValue) {
  const gguf::File file{.metadata = {{"u8", gguf::value(0, "\xff")},
                                     {"i8", gguf::value(1, "\xff")},
                                     {"u16", gguf::value(2, "\xff\xff")},
                                     {"i16", gguf::value(3, "\xff\xff")},
                                     {"u32", gguf::u32(UINT32_MAX)},
                                     {"i32", gguf::value(5, bytes_of(-7))},
                                     {"f32", gguf::f32(0.5)},
                                     {"flag", gguf::flag(true)},
                                     {"list", gguf::list(8, 2, with_length("") + with_length("é"))},
                                     {"u64", gguf::value(10, bytes_of(UINT64_MAX))},
                                     {"i64", gguf::value(11, bytes_of(INT64_MIN))},
                                     {"f64", gguf::value(12, bytes_of(0.1))}}};
  EXPECT_EQ(parse_gguf(file.bytes())->metadata().dump(),
            R"({"f32":0.5,"f64":0.1,"flag":true,"i16":-1,"i32":-7,"i64":-9223372036854775808,"i8":-1,)"
            R"("list":["","é"],"u16":65535,"u32":4294967295,"u64":18446744073709551615,"u8":255})");
}

TEST(Gguf, FindsAlignedTensorsAfterALargeVocabulary) {
  constexpr int kTokens = 150'000;
  std::string tokens;
  for (int i = 0; i < kTokens; ++i) tokens += with_length(std::to_string(i));
  gguf::File file{
      .metadata = {{"general.alignment", gguf::u32(256)}, {"tokens", gguf::list(8, kTokens, tokens)}},
      .version = 2,
      .alignment = 256};
  const auto checkpoint = parse_gguf(file.add({{"a", {2}}, {"b", {2}}}).bytes());
  EXPECT_EQ(checkpoint->metadata().at("tokens").at(kTokens - 1).dump(), "\"149999\"");
  EXPECT_EQ(read_pair(*checkpoint, "b"), Floats({3, 4}));
  EXPECT_EQ(checkpoint->weight_bytes(), 16);
}

TEST(Gguf, EveryTruncationIsRefused) {
  const std::string file =
      gguf::File{.metadata = {{"name", gguf::text("tiny")}}}.add({{"a", {2, 3}}}).bytes();
  for (size_t size = 0; size < file.size(); ++size) {
    expect_error([&] { parse_gguf(file.substr(0, size)); }, {"x.gguf", "truncated"});
  }
}

TEST(Gguf, AnInconsistentHeaderIsRefused) {
  const auto refused = [](gguf::File file, std::string_view cause) {
    file.data.resize(256);
    expect_error([&] { parse_gguf(file.bytes()); }, {"x.gguf", cause});
  };
  refused({.version = 1}, "version 1");
  refused({.version = 3 << 24}, "big-endian");
  refused({.metadata = {{"k", gguf::value(13, "")}}}, "k has the unknown value type 13");
  refused({.metadata = {{"k", gguf::value(8, bytes_of(UINT64_MAX))}}}, "truncated");
  refused({.metadata = {{"k", gguf::list(8, UINT64_MAX, "")}}}, "truncated");
  refused({.metadata = {{"k", gguf::list(9, 1, "")}}}, "list of lists");
  refused({.metadata = {{"k", gguf::list(0, kMaxGgufListItems + 1, std::string(kMaxGgufListItems, 'x'))}}},
          "limit");
  refused({.metadata = {{"general.alignment", gguf::u32(0)}}}, "power of two");
  refused({.tensors = {{"a", {256}, 21}}}, "unsupported type IQ3_S");
  refused({.tensors = {{"a", {256}, 999}}}, "unsupported type number 999");
  refused({.tensors = {{"a", {32, 48}, 8}}}, "rows of 48 values, but Q8_0");
  refused({.tensors = {{"a", {1, 1, 1, 1, 1}}}}, "5 dimensions");
  refused({.tensors = {{"a", {-1}}}}, "impossible shape");
  refused({.tensors = {{"a", {1}, 0, 4}}}, "invalid offset");
  refused({.tensors = {{"a", {1}, 0, UINT64_MAX - 31}}}, "invalid offset");
  refused({.tensors = {{"a", {9}}, {"b", {1}, 0, 32}}}, "a and b overlap");
  refused({.tensors = {{"a", {1}}, {"a", {1}, 0, 32}}}, "a appears twice");

  const std::string start = "GGUF" + bytes_of(3) + bytes_of<uint64_t>(0);
  const std::string entry = with_length("k") + gguf::u32(1);
  expect_error([&] { parse_gguf(start + bytes_of<uint64_t>(2) + entry + entry); }, {"k appears twice"});
  expect_error([&] { parse_gguf(start + bytes_of(UINT64_MAX)); }, {"keys; the limit"});
  expect_error([] { parse_gguf("<!DOCTYPE html>"); }, {"not a GGUF file"});
}

TEST(Find, TakesItsRowsFromTheFirstPlaceThatExists) {
  const auto checkpoint = parse_gguf(gguf::File{}.add({{"stack", {2, 3, 2}}, {"z", {2}}}).bytes());
  EXPECT_EQ(checkpoint->find({2, 2, {{"absent", {2, 2}}, {"stack", {2, 3, 2}, 3}}}).read_floats(),
            Floats({7, 8, 9, 10}));
  EXPECT_EQ(checkpoint->find({1, 2, {{"z", {1, 2}}}}).read_floats(), Floats({13, 14}));
  expect_error([&] { read_pair(*checkpoint, "absent"); }, {"x.gguf", "absent is missing"});
  expect_error(
      [&] {
        checkpoint->find({6, 2, {{"stack", {3, 2, 2}}}});
      },
      {"[2, 3, 2]", "calls for [3, 2, 2]"});
}

class Folder : public testing::Test {
 protected:
  void SetUp() override { fs::create_directories(root_); }
  void TearDown() override { fs::remove_all(root_); }

  void write(const std::string& name, const std::string& bytes) const {
    std::ofstream(root_ / name, std::ios::binary) << bytes;
  }

  void write_shards() const {
    write("config.json", "{}");
    write("model-00001-of-00002.safetensors", safetensors_file({{"a", {2}}}));
    write("model-00002-of-00002.safetensors", safetensors_file({{"b", {2}}, {"c", {2}}}));
  }

  void write_index(std::string_view tensor, std::string_view file) const {
    write("model.safetensors.index.json",
          fmt::format(R"({{"weight_map": {{"a": "model-00001-of-00002.safetensors", "{}": "{}"}}}})", tensor,
                      file));
  }

  void write_part(const std::string& name, uint32_t number, const std::string& tensor,
                  uint32_t tensors = 2) const {
    gguf::File part{.metadata = {{"split.no", gguf::u32(number)},
                                 {"split.count", gguf::u32(2)},
                                 {"split.tensors.count", gguf::u32(tensors)}}};
    write(name, part.add({{tensor, {2}}}).bytes());
  }

  void refused(std::initializer_list<std::string_view> words, const std::string& name = "") const {
    expect_error([&] { open_checkpoint(root_ / name); }, words);
  }

  fs::path root_ = fs::temp_directory_path() / fmt::format("cleave-checkpoint-{}", getpid());
};

TEST_F(Folder, AnIndexChoosesTheFiles) {
  write_shards();
  write("consolidated.safetensors", safetensors_file({{"a", {2}}}));
  refused({"tensor a is also in", "consolidated"});
  write_index("c", "model-00002-of-00002.safetensors");
  EXPECT_EQ(read_pair(*open_checkpoint(root_), "c"), Floats({3, 4}));
}

TEST_F(Folder, AWrongIndexIsRefused) {
  write_shards();
  write_index("d", "model-00002-of-00002.safetensors");
  refused({"model-00002-of-00002.safetensors", "tensor d is missing"});
  write_index("c", "gone.safetensors");
  refused({"gone.safetensors", "No such file"});
  write_index("c", "sub/../../model.safetensors");
  refused({"index.json", "inside the folder"});
}

TEST_F(Folder, WithoutAnIndexTheNamesTellWhichShardIsMissing) {
  write_shards();
  write("._model-00001-of-00002.safetensors", "left by macOS");
  EXPECT_EQ(open_checkpoint(root_)->tensors().size(), 3);
  fs::remove(root_ / "model-00001-of-00002.safetensors");
  refused({"model-00001-of-00002.safetensors", "No such file"});
}

TEST_F(Folder, ConfigurationAndSideFiles) {
  write("model.safetensors", safetensors_file({}));
  refused({"config.json", "No such file"});
  write("config.json", "{,}");
  refused({"config.json", "invalid JSON"});
  write("config.json", "\xEF\xBB\xBF{\r\n\"a\": 1\r\n}\r\n");
  write("notes.txt", "text");
  write("tokenizer.json", "version https://git-lfs.github.com/spec/v1\r\n");
  fs::create_symlink(root_ / "gone", root_ / "broken");

  const auto checkpoint = open_checkpoint(root_);
  EXPECT_EQ(checkpoint->metadata().dump(), R"({"a":1})");
  EXPECT_EQ(checkpoint->side_file("notes.txt"), "text");
  EXPECT_FALSE(checkpoint->side_file("absent"));
  expect_error([&] { checkpoint->side_file("tokenizer.json"); }, {"tokenizer.json", "Git LFS"});
  expect_error([&] { checkpoint->side_file("broken"); }, {"broken", "No such file"});
  refused({"name its folder"}, "model.safetensors");
}

TEST_F(Folder, WithoutUsableWeights) {
  refused({"absent", "No such file"}, "absent");
  refused({"no weights"});
  write("pytorch_model.bin", "");
  refused({"pytorch_model.bin", "save the model as safetensors"});
}

TEST_F(Folder, OneGgufModelIsFoundAndSeveralAreListed) {
  write("one.GGUF", gguf::File{}.add({{"a", {2}}}).bytes());
  write("mmproj-F16.gguf", "");
  write("one-MMProj.gguf", "");
  EXPECT_EQ(open_checkpoint(root_)->path(), root_ / "one.GGUF");
  write("two.gguf", "");
  refused({"one.GGUF, two.gguf"});
}

TEST_F(Folder, ASplitModelOpensFromAnyPart) {
  write_part("m-00001-of-00002.gguf", 0, "a");
  write_part("m-00002-of-00002.gguf", 1, "b");
  for (const char* name : {"", "m-00001-of-00002.gguf", "m-00002-of-00002.gguf"}) {
    const auto checkpoint = open_checkpoint(root_ / name);
    EXPECT_EQ(checkpoint->path(), root_ / "m-00001-of-00002.gguf");
    EXPECT_EQ(checkpoint->metadata().at("split.no").dump(), "0");
    EXPECT_EQ(checkpoint->tensors().size(), 2);
  }
}

TEST_F(Folder, MismatchedPartsAreRefused) {
  write_part("m-00001-of-00002.gguf", 0, "a", 3);
  refused({"m-00002-of-00002.gguf", "No such file"});
  write_part("m-00002-of-00002.gguf", 0, "b");
  refused({"m-00002-of-00002.gguf", "part 1 of 2"});
  write_part("m-00002-of-00002.gguf", 1, "b");
  refused({"split.tensors.count is 3"});
  write_part("renamed.gguf", 0, "a");
  refused({"renamed.gguf", "must end in -00001-of-00002.gguf"}, "renamed.gguf");
}

}  // namespace
}  // namespace cleave
