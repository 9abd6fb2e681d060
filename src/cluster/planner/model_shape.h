#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "plan/precision.h"
#include "plan/state_spec.h"

namespace cleave::planner {

struct MatrixSize {
  double values = 0;
  double bytes = 0;

  bool operator==(const MatrixSize&) const = default;
};

// What the cost of a layer depends on. A dense FFN is one expert.
struct LayerShape {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int window = 0;
  MatrixSize projections;  // attention's, and the router
  int experts = 0;
  int top_k = 0;
  MatrixSize expert;  // the mean
  CacheFormat cache_format = CacheFormat::bf16;

  bool operator==(const LayerShape&) const = default;
};

struct LayerGroup {
  LayerShape shape;
  int count = 0;
};

struct ModelShape {
  std::string family;
  DType dtype = DType::BF16;  // that most weights have
  int hidden_size = 0;
  int vocab_size = 0;
  int max_positions = 0;
  int layers = 0;
  std::vector<LayerGroup> groups;  // the last is the last layer alone
  MatrixSize head;
  double attention_bytes = 0;  // all that an attention worker holds
  double expert_bytes = 0;
  StateSpec state;
};

// `model` is a configuration file, a folder, a GGUF file or a hub name. No weights are downloaded. Of a
// quantized folder, it reads the headers, and the zero points and column groups that decide a matrix's type.
// Every matrix is taken to be in `precision.weights`, or else in the format that the model is published in.
ModelShape read_model_shape(const std::string& model, const Precision& precision);

}  // namespace cleave::planner
