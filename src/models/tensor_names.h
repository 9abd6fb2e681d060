#pragma once

#include <array>
#include <span>
#include <string_view>

namespace cleave {

// One way to store a layer's experts. A name with "*" is one tensor per expert, and any other stacks them
// all. Where `gate` and `up` are the same tensor, each expert's gate rows come first.
struct ExpertNames {
  std::string_view router, gate, up, down;
};

// What a format calls the parts that all families share, without ".weight" or ".bias".
struct TensorNames {
  std::string_view embedding, final_norm, head;
  std::string_view layers;  // "LAYERS.N." goes before each of the following
  std::string_view mixer_norm, query, key, value, output, query_norm, key_norm;
  std::string_view ffn_norm, gate, up, down;
  std::span<const ExpertNames> experts;  // empty where each family has its own
};

inline constexpr TensorNames kTransformersNames{
    .embedding = "model.embed_tokens",
    .final_norm = "model.norm",
    .head = "lm_head",
    .layers = "model.layers",
    .mixer_norm = "input_layernorm",
    .query = "self_attn.q_proj",
    .key = "self_attn.k_proj",
    .value = "self_attn.v_proj",
    .output = "self_attn.o_proj",
    .query_norm = "self_attn.q_norm",
    .key_norm = "self_attn.k_norm",
    .ffn_norm = "post_attention_layernorm",
    .gate = "mlp.gate_proj",
    .up = "mlp.up_proj",
    .down = "mlp.down_proj",
};

// As most families publish their experts, and as transformers 5 holds them.
inline constexpr ExpertNames kSeparateExperts{"mlp.gate.weight", "mlp.experts.*.gate_proj.weight",
                                              "mlp.experts.*.up_proj.weight",
                                              "mlp.experts.*.down_proj.weight"};
inline constexpr ExpertNames kFusedExperts{"mlp.gate.weight", "mlp.experts.gate_up_proj",
                                           "mlp.experts.gate_up_proj", "mlp.experts.down_proj"};

inline constexpr std::array<ExpertNames, 2> kGgufExperts{{
    {"ffn_gate_inp.weight", "ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight"},
    {"ffn_gate_inp.weight", "ffn_gate_up_exps.weight", "ffn_gate_up_exps.weight", "ffn_down_exps.weight"},
}};

inline constexpr TensorNames kGgufNames{
    .embedding = "token_embd",
    .final_norm = "output_norm",
    .head = "output",
    .layers = "blk",
    .mixer_norm = "attn_norm",
    .query = "attn_q",
    .key = "attn_k",
    .value = "attn_v",
    .output = "attn_output",
    .query_norm = "attn_q_norm",
    .key_norm = "attn_k_norm",
    .ffn_norm = "ffn_norm",
    .gate = "ffn_gate",
    .up = "ffn_up",
    .down = "ffn_down",
    .experts = kGgufExperts,
};

}  // namespace cleave
