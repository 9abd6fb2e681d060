#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/settings.h"
#include "models/inventory.h"
#include "models/rope.h"
#include "models/tensor_names.h"
#include "plan/model_spec.h"

namespace cleave {

enum class QueryKeyNorm : uint8_t { none, each_head, whole_row };

struct AttentionOptions {
  bool input_bias = false;  // on queries, keys and values
  bool output_bias = false;
  QueryKeyNorm norm = QueryKeyNorm::none;
  int window = 0;
  std::optional<float> score_scale;  // 1 / sqrt(head size) if absent
  std::optional<float> clip;
};

struct ExpertOptions {
  std::string width_key = "intermediate_size";
  bool renormalize = false;
  std::vector<ExpertNames> names;  // the published ones first
};

// A model's settings in transformers' words, whichever format they came from.
struct ModelSource {
  Settings config;
  const TensorNames* names = &kTransformersNames;
  PositionEncoding positions;
  Inventory* inventory = nullptr;  // null when only the configuration is known
  bool undeclared_biases = false;  // the format has no setting for them: a bias counts if its tensor is there
};

int read_head_size(const Settings& config);

// The parts that families are made of. Each weight is checked against the checkpoint as it is named.
class ModelBuilder {
 public:
  explicit ModelBuilder(const ModelSource& source);

  const Settings& config() const { return source_.config; }
  int layers() const { return layers_; }

  // The embedding, `make_layer` for each index, the final norm and the head.
  ModelSpec model(const std::function<LayerSpec(int)>& make_layer) const;
  LayerSpec layer(int index, MixerSpec mixer, FfnSpec ffn) const;

  AttentionSpec attention(int layer, const AttentionOptions& options) const;
  FfnSpec dense_ffn(int layer, bool bias = false) const;
  FfnSpec expert_ffn(int layer, const ExpertOptions& options) const;

  int experts() const;
  // `sliding_window`, or 0.
  int window() const;
  // For each layer, `window` or 0: as `layer_types` says, or else `window` from `first_windowed` on.
  std::vector<int> layer_windows(int window, int first_windowed) const;

 private:
  std::string in_layer(int layer, std::string_view name) const;
  Weight claimed(Weight weight) const;
  NormSpec norm(std::string_view name, int size) const;
  LinearSpec linear(const std::string& name, int rows, int cols, bool bias) const;
  void add_embedding_and_head(ModelSpec& model) const;

  const ModelSource& source_;
  const TensorNames& names_;
  int layers_;
  int hidden_;
  float epsilon_;
};

}  // namespace cleave
