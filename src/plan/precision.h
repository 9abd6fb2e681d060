#pragma once

#include <optional>

#include "base/dtype.h"
#include "base/strings.h"
#include "plan/model_spec.h"

namespace cleave {

// The losses that the user has asked for.
struct Precision {
  CacheFormat cache = CacheFormat::bf16;
  std::optional<DType> weights;  // to quantize to while loading
};

// As flags spell it.
inline std::string format_name(DType dtype) { return lowercase(std::string(info(dtype).name)); }

inline ModelSpec with_cache_format(ModelSpec model, CacheFormat format) {
  for (LayerSpec& layer : model.layers) {
    std::visit([&](auto& mixer) { mixer.cache_format = format; }, layer.mixer);
  }
  return model;
}

}  // namespace cleave
