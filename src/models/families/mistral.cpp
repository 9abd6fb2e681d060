#include "models/family.h"

namespace cleave {
namespace {

ModelSpec describe(const ModelBuilder& build) {
  const std::vector<int> windows = build.layer_windows(build.window(), 0);
  return build.model([&](int layer) {
    return build.layer(layer, build.attention(layer, {.window = windows[layer]}), build.dense_ffn(layer));
  });
}

}  // namespace

extern constexpr Family kMistral{
    .model_type = "mistral",
    .defaults =
        R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
                    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
                    "rms_norm_eps": 1e-6, "sliding_window": 4096})",
    .gguf = {.architecture = "llama", .marker_key = "attention.sliding_window", .interleaved_rope = true},
    .describe = describe,
};

}  // namespace cleave
