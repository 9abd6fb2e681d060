#include <algorithm>
#include <random>
#include <thread>

#include "checkpoint/expect_error.h"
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

TEST(Quantized, AnyThreadReadsTheSameBytesAtAnyOffset) {
  // More than a band of them.
  constexpr int64_t kRows = 1048;
  constexpr int64_t kCols = 8192;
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
    for (int i = 0; i < 30; ++i) {
      const size_t which = places() % tensors.size();
      std::string piece(places() % 200'000, '\0');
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
