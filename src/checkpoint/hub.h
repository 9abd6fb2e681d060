#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "base/json.h"

namespace cleave {

// What is known of a model before its weights are downloaded.
struct ModelPreview {
  uint64_t weight_bytes = 0;
  const Json* config = nullptr;  // config.json; null for GGUF
};

struct DownloadProgress {
  std::string file;
  uint64_t done_bytes = 0;
  uint64_t total_bytes = 0;
};

struct HubHooks {
  std::function<void(const ModelPreview&)> approve;  // throws to refuse the download
  std::function<void(const DownloadProgress&)> progress;
};

// The folder or GGUF file for `model`: a path, "org/name", or "org/name:QUANT" for a GGUF repository.
// Downloads what the Hugging Face cache lacks.
std::filesystem::path locate_model(const std::string& model, const HubHooks& hooks);

}  // namespace cleave
