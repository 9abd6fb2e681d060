#include "models/family.h"

namespace cleave {
namespace {

ModelSpec describe(const ModelBuilder& build) {
  const bool attention_bias = build.config().flag("attention_bias");
  const bool mlp_bias = build.config().flag("mlp_bias");
  return build.model([&](int layer) {
    return build.layer(layer,
                       build.attention(layer, {.input_bias = attention_bias, .output_bias = attention_bias}),
                       build.dense_ffn(layer, mlp_bias));
  });
}

}  // namespace

extern constexpr Family kLlama{
    .model_type = "llama",
    .defaults =
        R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
                    "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6})",
    .gguf = {.architecture = "llama", .interleaved_rope = true},
    .describe = describe,
};

}  // namespace cleave
