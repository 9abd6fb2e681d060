#pragma once

#include <span>
#include <string_view>

#include "models/builder.h"

namespace cleave {

// How llama.cpp's converter writes a family.
struct GgufConventions {
  std::string_view architecture;
  // Where families share an architecture, a key that only this one sets.
  std::string_view marker_key;
  // The converter reorders query and key rows so that rotated pairs are neighbours.
  bool interleaved_rope = false;
  // Settings that the architecture implies, as JSON in transformers' words.
  std::string_view implied = "{}";
};

struct Family {
  std::string_view model_type;
  // What transformers assumes for the keys that config.json leaves out, as JSON.
  std::string_view defaults;
  GgufConventions gguf;
  ModelSpec (*describe)(const ModelBuilder& build);
};

// A GGUF file belongs to the first that fits it.
std::span<const Family* const> families();

}  // namespace cleave
