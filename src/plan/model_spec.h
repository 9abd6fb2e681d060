#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "plan/state_spec.h"

// A model as plain data. It is built from a configuration alone and names its weights without opening them.
namespace cleave {

// One place where a checkpoint may keep a weight: rows of a tensor, its leading dimensions flattened.
struct WeightPlace {
  std::string tensor;
  std::vector<int64_t> shape;  // of the whole tensor, outermost first
  int64_t first_row = 0;
};

// A matrix of `rows` outputs by `cols` inputs, or a vector of one row. The first place that exists is used.
struct Weight {
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<WeightPlace> places;
};

struct LinearSpec {
  Weight weight;
  std::optional<Weight> bias;
};

// RMS norm over each run of weight.cols values: a whole row, or each head of it.
struct NormSpec {
  Weight weight;
  float epsilon = 0;
};

struct RopeSpec {
  // One per rotated pair. A pair turns by position * frequency, computed in float32.
  std::vector<float> frequencies;
  float magnitude = 1;       // multiplies cosine and sine (YaRN)
  bool interleaved = false;  // pairs are (2i, 2i + 1) rather than (i, i + frequencies.size())

  bool operator==(const RopeSpec&) const = default;
};

// Grouped-query attention: project, normalise, clip, rotate, attend, project.
struct AttentionSpec {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int window = 0;  // positions that a query sees, itself included; 0 for all
  float score_scale = 0;
  std::optional<float> clip;  // bounds queries, keys and values
  RopeSpec rope;
  LinearSpec query, key, value, output;
  std::optional<NormSpec> query_norm, key_norm;
  CacheFormat cache_format = CacheFormat::bf16;
};

using MixerSpec = std::variant<AttentionSpec>;

// down(silu(gate(x)) * up(x))
struct ExpertSpec {
  LinearSpec gate, up, down;
};

// A softmax over all experts, of which the `top_k` largest are taken.
struct RouterSpec {
  Weight weight;
  int top_k = 0;
  bool renormalize = false;  // the chosen weights sum to 1
};

// A dense FFN is one expert with no router.
struct FfnSpec {
  std::optional<RouterSpec> router;
  std::vector<ExpertSpec> experts;
};

// x += branch_scale * branch(norm(x)), for the mixer and then for the FFN.
struct ResidualSpec {
  float branch_scale = 1;
};

struct LayerSpec {
  NormSpec mixer_norm;
  MixerSpec mixer;
  NormSpec ffn_norm;
  FfnSpec ffn;
  ResidualSpec residual;
};

struct ModelSpec {
  std::string family;
  int vocab_size = 0;
  int hidden_size = 0;
  int max_positions = 0;
  Weight embedding;
  float embedding_scale = 1;
  std::vector<LayerSpec> layers;
  NormSpec final_norm;
  std::optional<Weight> head;  // absent when tied to the embedding
  float logit_scale = 1;
};

}  // namespace cleave
