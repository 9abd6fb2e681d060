#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace cleave {

struct HubSettings {
  std::string endpoint;
  std::string token;
  std::filesystem::path cache;
  bool offline = false;
  std::chrono::seconds silence_limit{30};
};

// From the variables and the token file that huggingface_hub reads, in its order of precedence.
HubSettings hub_settings_from_environment();

}  // namespace cleave
