#include "models/builder.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "models/size_limits.h"

namespace cleave {
namespace {

Weight matrix(std::string tensor, int rows, int cols) {
  return {rows, cols, {{std::move(tensor), {rows, cols}}}};
}

Weight vector(std::string tensor, int size) { return {1, size, {{std::move(tensor), {size}}}}; }

bool same_bytes(const StoredTensor& a, const StoredTensor& b) {
  constexpr int64_t kChunkBytes = 1 << 20;
  if (a.dtype != b.dtype || !a.column_order != !b.column_order) return false;
  if (a.column_order && *a.column_order != *b.column_order) return false;
  std::string a_chunk;
  std::string b_chunk;
  for (int64_t at = 0; at < a.bytes() && a_chunk == b_chunk; at += kChunkBytes) {
    a_chunk.resize(std::min(kChunkBytes, a.bytes() - at));
    b_chunk.resize(a_chunk.size());
    a.source->read(a.offset + at, std::as_writable_bytes(std::span(a_chunk)));
    b.source->read(b.offset + at, std::as_writable_bytes(std::span(b_chunk)));
  }
  return a_chunk == b_chunk;
}

struct ExpertSlot {
  int index = 0;
  int count = 0;
  int part = 0;  // of the `parts` matrices that the tensor holds for each expert
  int parts = 1;
};

void add_place(Weight& weight, std::string tensor, const ExpertSlot& slot) {
  if (const size_t star = tensor.find('*'); star != std::string::npos) {
    weight.places.push_back(
        {tensor.replace(star, 1, std::to_string(slot.index)), {weight.rows, weight.cols}});
  } else {
    weight.places.push_back({std::move(tensor),
                             {slot.count, slot.parts * weight.rows, weight.cols},
                             (slot.index * slot.parts + slot.part) * weight.rows});
  }
}

int read_heads(const Settings& config) { return config.integer("num_attention_heads", 1, kMaxHeads); }

int read_hidden_size(const Settings& config) { return config.integer("hidden_size", 1, kMaxWidth); }

}  // namespace

int read_head_size(const Settings& config) {
  const int size = config.integer("head_dim", 1, kMaxHeadSize, read_hidden_size(config) / read_heads(config));
  if (size < 2 || size > kMaxHeadSize || size % 2 != 0) {
    config.reject(
        config.has("head_dim") ? "head_dim" : "num_attention_heads",
        fmt::format("that makes heads of size {}; the size must be even, from 2 to {}", size, kMaxHeadSize));
  }
  return size;
}

ModelBuilder::ModelBuilder(const ModelSource& source)
    : source_(source),
      names_(*source.names),
      layers_(source.config.integer("num_hidden_layers", 1, kMaxLayers)),
      hidden_(read_hidden_size(source.config)),
      epsilon_(static_cast<float>(source.config.real("rms_norm_eps", 0, 1))) {}

ModelSpec ModelBuilder::model(const std::function<LayerSpec(int)>& make_layer) const {
  ModelSpec model{.vocab_size = config().integer("vocab_size", 1, kMaxVocabSize),
                  .hidden_size = hidden_,
                  .max_positions = source_.positions.max_positions};
  add_embedding_and_head(model);
  for (int index = 0; index < layers_; ++index) model.layers.push_back(make_layer(index));
  model.final_norm = norm(names_.final_norm, hidden_);
  return model;
}

// As in transformers, a tied model may store either tensor or both, and two that differ are not tied.
void ModelBuilder::add_embedding_and_head(ModelSpec& model) const {
  model.embedding = matrix(fmt::format("{}.weight", names_.embedding), model.vocab_size, hidden_);
  const Weight head = matrix(fmt::format("{}.weight", names_.head), model.vocab_size, hidden_);
  Inventory* inventory = source_.inventory;
  if (!config().flag("tie_word_embeddings")) {
    model.embedding = claimed(model.embedding);
    model.head = claimed(head);
  } else if (inventory == nullptr || !inventory->has(head)) {
    model.embedding = claimed(model.embedding);
  } else if (!inventory->has(model.embedding)) {
    model.embedding = claimed(head);
  } else if (!same_bytes(inventory->claim(model.embedding), inventory->claim(head))) {
    log::warning("tie_word_embeddings is true, but {}.weight differs from the embedding; using both",
                 names_.head);
    model.head = head;
  }
}

LayerSpec ModelBuilder::layer(int index, MixerSpec mixer, FfnSpec ffn) const {
  return {.mixer_norm = norm(in_layer(index, names_.mixer_norm), hidden_),
          .mixer = std::move(mixer),
          .ffn_norm = norm(in_layer(index, names_.ffn_norm), hidden_),
          .ffn = std::move(ffn)};
}

AttentionSpec ModelBuilder::attention(int layer, const AttentionOptions& options) const {
  const int heads = read_heads(config());
  const int kv_heads = config().integer("num_key_value_heads", 1, kMaxHeads, heads);
  if (heads % kv_heads != 0) {
    config().reject("num_key_value_heads", fmt::format("it must divide the {} attention heads", heads));
  }
  const int size = read_head_size(config());
  AttentionSpec spec{
      .heads = heads,
      .kv_heads = kv_heads,
      .head_size = size,
      .window = options.window,
      .score_scale = options.score_scale.value_or(static_cast<float>(1 / std::sqrt(size))),
      .clip = options.clip,
      .rope = source_.positions.rope,
      .query = linear(in_layer(layer, names_.query), heads * size, hidden_, options.input_bias),
      .key = linear(in_layer(layer, names_.key), kv_heads * size, hidden_, options.input_bias),
      .value = linear(in_layer(layer, names_.value), kv_heads * size, hidden_, options.input_bias),
      .output = linear(in_layer(layer, names_.output), hidden_, heads * size, options.output_bias)};
  if (options.norm != QueryKeyNorm::none) {
    const bool whole_row = options.norm == QueryKeyNorm::whole_row;
    spec.query_norm = norm(in_layer(layer, names_.query_norm), whole_row ? heads * size : size);
    spec.key_norm = norm(in_layer(layer, names_.key_norm), whole_row ? kv_heads * size : size);
  }
  return spec;
}

FfnSpec ModelBuilder::dense_ffn(int layer, bool bias) const {
  const int width = config().integer("intermediate_size", 1, kMaxWidth);
  FfnSpec ffn;
  ffn.experts.push_back({.gate = linear(in_layer(layer, names_.gate), width, hidden_, bias),
                         .up = linear(in_layer(layer, names_.up), width, hidden_, bias),
                         .down = linear(in_layer(layer, names_.down), hidden_, width, bias)});
  return ffn;
}

FfnSpec ModelBuilder::expert_ffn(int layer, const ExpertOptions& options) const {
  const std::span<const ExpertNames> spellings = names_.experts.empty() ? options.names : names_.experts;
  const int count = experts();
  const int top_k = config().integer("num_experts_per_tok", 1, count);
  const int width = config().integer(options.width_key, 1, kMaxWidth);

  Weight router{count, hidden_};
  for (const ExpertNames& names : spellings) {
    router.places.push_back({in_layer(layer, names.router), {count, hidden_}});
  }
  FfnSpec ffn{.router = RouterSpec{claimed(std::move(router)), top_k, options.renormalize}};
  for (int index = 0; index < count; ++index) {
    Weight gate{width, hidden_};
    Weight up{width, hidden_};
    Weight down{hidden_, width};
    for (const ExpertNames& names : spellings) {
      const int parts = names.gate == names.up ? 2 : 1;
      add_place(gate, in_layer(layer, names.gate), {index, count, 0, parts});
      add_place(up, in_layer(layer, names.up), {index, count, parts - 1, parts});
      add_place(down, in_layer(layer, names.down), {index, count});
    }
    ffn.experts.push_back({{claimed(std::move(gate))}, {claimed(std::move(up))}, {claimed(std::move(down))}});
  }
  return ffn;
}

int ModelBuilder::experts() const {
  // Transformers treats the two keys as one.
  const char* key = config().has("num_local_experts") ? "num_local_experts" : "num_experts";
  return config().integer(key, 1, kMaxExperts / layers_);
}

int ModelBuilder::window() const { return config().integer("sliding_window", 1, kMaxPositions, 0); }

std::vector<int> ModelBuilder::layer_windows(int window, int first_windowed) const {
  std::vector<int> windows(layers_);
  if (!config().has("layer_types")) {
    std::fill(windows.begin() + std::min(first_windowed, layers_), windows.end(), window);
    return windows;
  }
  const std::vector<std::string> types = config().texts("layer_types");
  if (types.size() != windows.size()) {
    config().reject("layer_types", fmt::format("it must name each of the {} layers", layers_));
  }
  for (int layer = 0; layer < layers_; ++layer) {
    if (types[layer] == "full_attention") continue;
    if (types[layer] != "sliding_attention") {
      config().reject("layer_types", "only full_attention and sliding_attention are supported");
    }
    if (window == 0) config().reject("layer_types", "no sliding window is in use");
    windows[layer] = window;
  }
  return windows;
}

std::string ModelBuilder::in_layer(int layer, std::string_view name) const {
  return fmt::format("{}.{}.{}", names_.layers, layer, name);
}

Weight ModelBuilder::claimed(Weight weight) const {
  if (source_.inventory != nullptr) source_.inventory->claim(weight);
  return weight;
}

NormSpec ModelBuilder::norm(std::string_view name, int size) const {
  return {claimed(vector(fmt::format("{}.weight", name), size)), epsilon_};
}

LinearSpec ModelBuilder::linear(const std::string& name, int rows, int cols, bool bias) const {
  LinearSpec spec{claimed(matrix(name + ".weight", rows, cols))};
  Weight offsets = vector(name + ".bias", rows);
  if (bias || (source_.undeclared_biases && source_.inventory->has(offsets))) {
    spec.bias = claimed(std::move(offsets));
  }
  return spec;
}

}  // namespace cleave
