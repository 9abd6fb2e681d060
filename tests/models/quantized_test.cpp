#include <algorithm>
#include <random>
#include <thread>

#include "checkpoint/expect_error.h"
#include "checkpoint/gathered_source.h"
#include "models/describe.h"
#include "models/smallest_model.h"

// Whether the values are those of each format's own package is tested in tests/e2e/test_formats.py.
namespace cleave {
namespace {

void describe(const SmallestQuantized& model) {
  describe_model(*open_in_memory(model.config(), model.file()));
}

SmallestQuantized with(const std::string& method, const std::string& name, const RawTensor& tensor) {
  SmallestQuantized model = smallest_quantized().at(method);
  model.parts[name] = tensor;
  return model;
}

void refused(const SmallestQuantized& model, std::initializer_list<std::string_view> words) {
  expect_error([&] { describe(model); }, words);
}

std::unique_ptr<Checkpoint> open_tensors(std::string_view settings, const RawTensors& tensors) {
  return open_in_memory(fmt::format(R"({{"quantization_config":{}}})", settings),
                        raw_safetensors_file(tensors));
}

RawTensor noise(const std::string& type, const std::vector<int64_t>& shape, std::mt19937& random) {
  RawTensor tensor = blank(type, shape);
  for (char& byte : tensor.bytes) byte = static_cast<char>(random());
  return tensor;
}

TEST(Quantized, EveryPartMustBeThereWithItsShapeTypeAndSize) {
  for (const auto& [method, model] : smallest_quantized()) {
    EXPECT_NO_THROW(describe(model)) << method;
    for (const auto& [name, part] : model.parts) {
      SmallestQuantized lacking = model;
      lacking.parts.erase(name);
      refused(lacking, {"q_proj.", "is missing"});
      refused(with(method, name, blank(part.type, {3, 5})), {"q_proj." + name, "[3, 5]"});
      refused(with(method, name, {"F8_E5M2", part.shape, part.bytes}), {"q_proj." + name, "F8_E5M2"});
      refused(with(method, name, {part.type, part.shape, part.bytes + "more"}), {"q_proj." + name, "bytes"});
    }
  }
}

TEST(Quantized, CodesWithoutTheirConfigurationAreRefused) {
  for (const auto& [method, model] : smallest_quantized()) {
    refused({"null", model.parts}, {"q_proj.", "no quantization_config"});
    for (const auto& [other_method, other] : smallest_quantized()) {
      if (other_method != method) refused({other.settings, model.parts}, {"q_proj."});
    }
  }
}

TEST(Quantized, ATensorThatWouldChangeTheValuesIsNeverIgnored) {
  for (const char* name : {"pre_quant_scale", "weight_global_scale", "weight_zero_point", "weight_g_idx"}) {
    refused(with("modelopt", name, blank("F32", {4})), {name});
  }
  refused(with("awq", "g_idx", blank("I32", {4})), {"g_idx"});
  refused(with("gptq", "weight", blank("F32", {4, 4})), {"q_proj.weight has no use"});
  refused(with("fp8", "weight", blank("BF16", {4, 4})), {"weight_scale_inv has no use", "BF16"});
  refused(with("fp8", "weight_scale", blank("F32", {2, 1})), {"weight_scale_inv has no use"});
  refused(with("gptq", "g_idx", {"I32", {4}, std::string(16, '\xff')}), {"g_idx must put 4 columns"});
  EXPECT_NO_THROW(describe(with("modelopt", "input_scale", blank("F32", {}))));
}

TEST(Quantized, UnsupportedSettingsAreRefusedByName) {
  const auto refused_key = [](const std::string& settings, std::string_view key) {
    const SmallestQuantized model{settings};
    expect_error([&] { describe_config(parse_json(model.config())); }, {"config.json", key});
  };
  const auto method = [](std::string_view name, std::string_view rest) {
    return fmt::format(R"({{"quant_method":"{}",{}}})", name, rest);
  };
  const auto weights = [&](std::string_view fields) {
    return method("compressed-tensors",
                  fmt::format(R"("config_groups":{{"a":{{"weights":{{{}}}}}}})", fields));
  };
  refused_key(R"({"quant_algo":"NVFP4_AWQ"})", "NVFP4_AWQ");
  refused_key(R"({"quant_algo":"MIXED_PRECISION","quantized_layers":{"x":{"quant_algo":"W8A16"}}})",
              "x.quant_algo");
  refused_key(R"({"quant_algo":"NVFP4","pre_quant_scale":true})", "pre_quant_scale");
  refused_key(method("compressed-tensors", R"("transform_config":{"config_groups":{}})"), "transform_config");
  refused_key(method("compressed-tensors", R"("sparsity_config":{"format":"sparse-24-bitmask"})"),
              "sparse-24");
  refused_key(weights(R"("num_bits":8)"), "num_bits");
  refused_key(weights(R"("type":"codebook")"), "codebook");
  refused_key(weights(R"("num_bits":4,"group_size":16)"), "group_size");
  refused_key(weights(R"("type":"float","symmetric":false)"), "symmetric");
  refused_key(method("fp8", R"("fmt":"e5m2")"), "e5m2");
  refused_key(method("fp8", R"("weight_block_size":[128,0])"), "weight_block_size");
  refused_key(method("awq", R"("version":"gemv")"), "gemv");
  refused_key(method("gptq", R"("bits":3)"), "bits");
  refused_key(method("gptq", R"("dynamic":{"+:.*":{"bits":8}})"), "+:.*.bits");
  refused_key(method("gptq", R"("checkpoint_format":"marlin")"), "marlin");
  refused_key(method("gptq", R"("checkpoint_format":"gptq","format":"gptq_v2")"), "gptq_v2");
  refused_key(method("gptq", R"("rotation":"hadamard")"), "rotation");
}

TEST(Quantized, ScalesThatCanBeReadInTwoWaysAreRefused) {
  const RawTensors tensors{{"a", blank("F8_E4M3", {2, 192, 4})}, {"a_scale_inv", blank("F32", {2, 2, 1})}};
  const auto fused = open_tensors(R"({"quant_method":"fp8","weight_block_size":[128,128]})", tensors);
  EXPECT_NO_THROW(fused->find({192, 4, {{"a", {2, 192, 4}}}}));
  expect_error([&] { fused->find({96, 4, {{"a", {2, 192, 4}}}}); }, {"96 rows", "128"});

  const auto two =
      open_tensors(R"({"quant_method":"awq","group_size":128,"dynamic":{"a":{"group_size":96}}})",
                   {{"a.qweight", blank("I32", {192, 1})}, {"a.scales", blank("F16", {2, 8})}});
  expect_error([&] { two->find({8, 192, {{"a.weight", {8, 192}}}}); }, {"a.scales fits two"});
}

TEST(Quantized, FusedGateAndUpKeepTheirOwnScales) {
  constexpr char kOne = 0x38;
  float next = 1;
  const auto checkpoint = open_tensors(R"({"quant_method":"fp8"})",
                                       {{"a", {"F8_E4M3", {2, 4, 1}, std::string(8, kOne)}},
                                        {"a_scale_inv", {"F32", {2, 2, 1}, counting_floats({4}, next)}}});
  for (int64_t part = 0; part < 4; ++part) {
    EXPECT_EQ(checkpoint->find({2, 1, {{"a", {2, 4, 1}, 2 * part}}}).read_floats(),
              std::vector<float>(2, part + 1));
  }
}

TEST(Quantized, WeightBytesAreThoseOfTheBlocks) {
  for (const auto& [method, model] : smallest_quantized()) {
    const auto checkpoint = open_in_memory(model.config(), model.file());
    const Weight query = std::get<AttentionSpec>(describe_model(*checkpoint).layers[0].mixer).query.weight;
    const uint64_t others =
        open_in_memory(kSmallestConfig, safetensors_file(smallest_tensors()))->weight_bytes() - 64;
    EXPECT_EQ(checkpoint->weight_bytes() - others, checkpoint->find(query).bytes()) << method;
  }
}

TEST(Quantized, ModelOptIsKnownByAnyOfItsNames) {
  SmallestQuantized model = smallest_quantized().at("modelopt");
  model.settings = R"({"quant_method":"modelopt_fp4","quant_algo":"NVFP4"})";
  EXPECT_NO_THROW(describe(model));
}

TEST(Quantized, TheScalesShowAGroupSizeThatW4a8LeavesOut) {
  for (const int64_t groups : {2, 4}) {
    const RawTensors tensors{{"a", blank("U8", {2, 32})},
                             {"a_scale", blank("F8_E4M3", {2, groups})},
                             {"a_scale_2", blank("F32", {})}};
    EXPECT_NO_THROW(
        open_tensors(R"({"quant_algo":"W4A8_NVFP4_FP8"})", tensors)->find({2, 64, {{"a", {2, 64}}}}));
  }
}

TEST(Quantized, TheScalesTypeTellsFp8FromMxfp8InOneGroup) {
  const auto checkpoint =
      open_tensors(R"({"quant_algo":"MIXED_PRECISION","quantized_layers":{"a":{"quant_algo":"MXFP8"},)"
                   R"("b":{"quant_algo":"FP8_PER_CHANNEL_PER_TOKEN"}}})",
                   {{"a", blank("F8_E4M3", {2, 32})},
                    {"a_scale", blank("U8", {2, 1})},
                    {"b", blank("F8_E4M3", {2, 32})},
                    {"b_scale", blank("F32", {2, 1})}});
  EXPECT_EQ(checkpoint->find({2, 32, {{"a", {2, 32}}}}).dtype, DType::MXFP8);
  EXPECT_EQ(checkpoint->find({2, 32, {{"b", {2, 32}}}}).dtype, DType::FP8);
}

TEST(Quantized, EveryZeroPointButThePaddingDecidesWhetherAMatrixIsCentred) {
  // Twelve rows, so the last two bytes of each group's eight are padding.
  for (size_t changed = 0; changed < 16; ++changed) {
    RawTensor zeros{"I32", {2, 2}, std::string(16, '\x77')};
    zeros.bytes[changed] = 0;
    const auto checkpoint = open_tensors(
        R"({"quant_method":"gptq","group_size":32})",
        {{"a.qweight", blank("I32", {8, 12})}, {"a.scales", blank("F16", {2, 12})}, {"a.qzeros", zeros}});
    EXPECT_EQ(checkpoint->find({12, 64, {{"a.weight", {12, 64}}}}).dtype,
              changed % 8 < 6 ? DType::INT4_32 : DType::Q4_0)
        << changed;
  }
}

TEST(Quantized, EqualColumnOrdersAreKeptOnce) {
  RawTensors tensors;
  for (const char* name : {"a", "b", "c"}) {
    RawTensor groups{"I32", {64}, std::string(256, '\0')};
    for (size_t col = 0; col < 32; ++col) groups.bytes[col * (*name == 'c' ? 8 : 4)] = 1;
    tensors.insert({{fmt::format("{}.qweight", name), blank("I32", {8, 8})},
                    {fmt::format("{}.scales", name), blank("F16", {2, 8})},
                    {fmt::format("{}.qzeros", name), blank("I32", {2, 1})},
                    {fmt::format("{}.g_idx", name), groups}});
  }
  const auto checkpoint = open_tensors(R"({"quant_method":"gptq","group_size":32,"desc_act":true})", tensors);
  const auto order = [&](const char* name) {
    return checkpoint->find({8, 64, {{name, {8, 64}}}}).column_order;
  };
  EXPECT_EQ(order("a.weight"), order("b.weight"));
  EXPECT_NE(order("a.weight"), order("c.weight"));
}

struct CountedZeros final : ByteSource {
  const std::string& name() const override { return label; }
  uint64_t size() const override { return UINT64_MAX; }
  void read(uint64_t /*offset*/, std::span<std::byte> out) const override {
    std::ranges::fill(out, std::byte{0});
    ++reads;
    bytes += out.size();
  }

  std::string label = "zeros";
  mutable size_t reads = 0;
  mutable size_t bytes = 0;
};

TEST(Quantized, AWideTransposedMatrixIsSampledInFewBytesAndLoadedInFewReads) {
  const auto file = std::make_shared<CountedZeros>();
  const ScatteredMatrix matrix{.method = QuantMethod::awq,
                               .format = {WeightCodes::int4, 1, 128, true},
                               .dtype = DType::INT4_128,
                               .rows = 2056,
                               .cols = 8192,
                               .codes = {file},
                               .scales = {file},
                               .zero_points = ScatteredMatrix::Part{file}};
  EXPECT_FALSE(matrix.is_centred());
  const auto source = gathered_source("a", matrix);
  std::array<std::byte, 256> sample{};
  source->read(0, sample);
  EXPECT_LT(file->bytes, 20'000);
  file->reads = 0;
  source->read_all();
  // Two bands, each with a read for every column and a few more.
  EXPECT_LT(file->reads, 2 * 8400);
}

TEST(Quantized, AnyThreadReadsTheSameBytesAtAnyOffset) {
  // More than a band of them.
  constexpr int64_t kRows = 2072;
  constexpr int64_t kCols = 4096;
  constexpr int64_t kGroups = kCols / 128;
  std::mt19937 random(1);
  const RawTensor scales = noise("F16", {kGroups, kRows}, random);
  const RawTensor zeros = noise("I32", {kGroups, kRows / 8}, random);
  const std::string codes = noise("U8", {kRows, kCols / 2}, random).bytes;

  // The same codes, row by row and as GPTQ turns them.
  std::string turned(codes.size(), '\0');
  for (int64_t row = 0; row < kRows; ++row) {
    for (int64_t word = 0; word < kCols / 8; ++word) {
      codes.copy(&turned[4 * (word * kRows + row)], 4, row * kCols / 2 + 4 * word);
    }
  }
  const Weight weight{kRows, kCols, {{"a.weight", {kRows, kCols}}}};
  const auto transposed = [&](std::string_view settings, const RawTensor& qweight) {
    return open_tensors(settings, {{"a.qweight", qweight}, {"a.scales", scales}, {"a.qzeros", zeros}})
        ->find(weight);
  };
  const std::vector<StoredTensor> tensors{
      transposed(R"({"quant_method":"gptq"})", {"I32", {kCols / 8, kRows}, turned}),
      transposed(R"({"quant_method":"awq"})", {"I32", {kCols, kRows / 8}, codes}),
      open_tensors(
          R"({"quant_method":"compressed-tensors","config_groups":{"a":{"weights":{"num_bits":4,"group_size":128}}}})",
          {{"a.weight_packed", {"I32", {kRows, kCols / 8}, codes}},
           {"a.weight_scale", {"F16", {kRows, kGroups}, scales.bytes}}})
          ->find(weight)};
  std::vector<std::string> wholes(tensors.size());
  std::ranges::transform(tensors, wholes.begin(),
                         [](const auto& tensor) { return tensor.source->read_all(); });
  EXPECT_EQ(wholes[0].substr(wholes[0].size() - 64), codes.substr(codes.size() - 64));

  const auto read_pieces = [&](unsigned seed) {
    std::mt19937 places(seed);
    for (int i = 0; i < 60; ++i) {
      const size_t which = places() % tensors.size();
      std::string piece(places() % (i % 2 == 0 ? 200'000 : 257), '\0');
      const size_t offset = wholes[which].size() - piece.size() - places() % 300'000;
      tensors[which].source->read(offset, std::as_writable_bytes(std::span(piece)));
      EXPECT_TRUE(piece == wholes[which].substr(offset, piece.size())) << which << " at " << offset;
    }
  };
  const std::jthread other(read_pieces, 1);
  read_pieces(2);
}

}  // namespace
}  // namespace cleave
