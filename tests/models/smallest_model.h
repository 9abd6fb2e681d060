#pragma once

#include "checkpoint/file_writers.h"
#include "checkpoint/safetensors.h"

// A one-layer Mixtral in both formats, small enough for a fuzzer to start from.
namespace cleave {

inline constexpr std::string_view kSmallestConfig =
    R"({"model_type":"mixtral","vocab_size":3,"hidden_size":4,"intermediate_size":1,"num_hidden_layers":1,)"
    R"("num_attention_heads":1,"num_key_value_heads":1,"num_local_experts":2,"tie_word_embeddings":true,)"
    R"("eos_token_id":[2,-1,3,2,0],"rope_parameters":{"rope_type":"yarn","factor":2}})";

inline Shapes smallest_tensors() {
  Shapes shapes{{"model.embed_tokens.weight", {3, 4}},
                {"model.norm.weight", {4}},
                {"model.layers.0.input_layernorm.weight", {4}},
                {"model.layers.0.post_attention_layernorm.weight", {4}},
                {"model.layers.0.mlp.gate.weight", {2, 4}},
                {"model.layers.0.mlp.experts.gate_up_proj", {2, 2, 4}},
                {"model.layers.0.mlp.experts.down_proj", {2, 4, 1}}};
  for (const char part : {'q', 'k', 'v', 'o'}) {
    shapes[fmt::format("model.layers.0.self_attn.{}_proj.weight", part)] = {4, 4};
  }
  return shapes;
}

struct SmallestQuantized {
  std::string_view settings;
  RawTensors parts;  // of the queries' projection

  std::string config() const {
    return fmt::format(R"({{"quantization_config":{},{})", settings, kSmallestConfig.substr(1));
  }

  std::string file() const {
    constexpr std::string_view kModule = "model.layers.0.self_attn.q_proj.";
    RawTensors tensors = counting_tensors(smallest_tensors());
    tensors.erase(fmt::format("{}weight", kModule));
    for (const auto& [name, part] : parts) tensors[fmt::format("{}{}", kModule, name)] = part;
    return raw_safetensors_file(tensors);
  }
};

// By method, with one matrix quantized.
inline std::map<std::string, SmallestQuantized> smallest_quantized() {
  return {
      {"modelopt",
       {R"({"quant_algo":"NVFP4"})",
        {{"weight", blank("U8", {4, 2})},
         {"weight_scale", blank("F8_E4M3", {4, 1})},
         {"weight_scale_2", blank("F32", {})}}}},
      {"compressed-tensors",
       {R"({"quant_method":"compressed-tensors","config_groups":{"a":{"weights":{"num_bits":4,"group_size":32,"symmetric":false}}}})",
        {{"weight_packed", blank("I32", {4, 1})},
         {"weight_scale", blank("BF16", {4, 1})},
         {"weight_zero_point", blank("I32", {1, 1})}}}},
      {"fp8",
       {R"({"quant_method":"fp8","weight_block_size":[2,128]})",
        {{"weight", blank("F8_E4M3", {4, 4})}, {"weight_scale_inv", blank("F32", {2, 1})}}}},
      {"awq",
       {R"({"quant_method":"awq","version":"GEMM"})",
        {{"qweight", blank("I32", {4, 1})},
         {"scales", blank("F16", {1, 4})},
         {"qzeros", blank("I32", {1, 1})}}}},
      {"gptq",
       {R"({"quant_method":"gptq","group_size":32,"desc_act":true})",
        {{"qweight", blank("I32", {1, 4})},
         {"scales", blank("F16", {1, 4})},
         {"qzeros", blank("I32", {1, 1})},
         {"g_idx", blank("I32", {4})}}}}};
}

inline gguf::File smallest_gguf() {
  gguf::File file{.metadata = {{"general.architecture", gguf::text("llama")},
                               {"llama.block_count", gguf::u32(1)},
                               {"llama.context_length", gguf::u32(64)},
                               {"llama.embedding_length", gguf::u32(4)},
                               {"llama.feed_forward_length", gguf::u32(1)},
                               {"llama.attention.head_count", gguf::u32(1)},
                               {"llama.attention.layer_norm_rms_epsilon", gguf::f32(0.25)},
                               {"llama.expert_count", gguf::u32(2)},
                               {"llama.expert_used_count", gguf::u32(1)},
                               {"llama.rope.freq_base", gguf::f32(16)},
                               {"llama.rope.scaling.type", gguf::text("none")},
                               {"tokenizer.ggml.eos_token_id", gguf::u32(2)},
                               {"tokenizer.ggml.tokens",
                                gguf::list(8, 3, with_length("a") + with_length("b") + with_length("c"))}}};
  file.add({{"token_embd.weight", {3, 4}},
            {"output_norm.weight", {4}},
            {"blk.0.attn_norm.weight", {4}},
            {"blk.0.ffn_norm.weight", {4}},
            {"blk.0.ffn_gate_inp.weight", {2, 4}},
            {"blk.0.ffn_gate_exps.weight", {2, 1, 4}},
            {"blk.0.ffn_up_exps.weight", {2, 1, 4}},
            {"blk.0.ffn_down_exps.weight", {2, 4, 1}}});
  for (const char* part : {"q", "k", "v", "output"})
    file.add({{fmt::format("blk.0.attn_{}.weight", part), {4, 4}}});
  return file;
}

inline std::unique_ptr<Checkpoint> open_in_memory(std::string_view config, const std::string& safetensors) {
  return make_checkpoint(CheckpointFormat::safetensors, "no-such-folder", parse_json(config),
                         read_safetensors(memory_source("model.safetensors", safetensors)));
}

}  // namespace cleave
