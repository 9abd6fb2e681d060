#include "checkpoint/hub_settings.h"

#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <initializer_list>
#include <optional>

#include "base/byte_source.h"
#include "base/error.h"
#include "base/strings.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

std::optional<std::string> variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return std::nullopt;
}

// Service files and container images set such variables without a shell to expand the tilde.
fs::path expand_home(const std::string& path) {
  if (!path.starts_with("~/")) return path;
  const auto home = variable({"HOME"});
  if (!home) fail("HOME is not set, so {} has no meaning: set HF_HOME to a folder for downloads", path);
  return *home + path.substr(1);
}

bool is_true(const std::string& value) {
  const std::string word = lowercase(value);
  return word == "1" || word == "on" || word == "yes" || word == "true";
}

std::string read_token(const std::string& hf_home) {
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}).value_or("");
  const std::string file = variable({"HF_TOKEN_PATH"}).value_or(hf_home + "/token");
  if (token.empty() && (!file.starts_with("~/") || variable({"HOME"}))) {
    const fs::path path = expand_home(file);
    if (access(path.c_str(), R_OK) == 0) token = open_file(path)->read_all();
  }
  drop_byte_order_mark(token);
  std::erase_if(token, [](char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; });
  return token;
}

std::chrono::seconds parse_timeout(const std::string& text) {
  int seconds = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seconds);
  if (error != std::errc() || *end != '\0' || seconds <= 0) {
    fail("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds above 0, not '{}'", text);
  }
  return std::chrono::seconds(seconds);
}

}  // namespace

HubSettings hub_settings_from_environment() {
  const std::string hf_home =
      variable({"HF_HOME"}).value_or(variable({"XDG_CACHE_HOME"}).value_or("~/.cache") + "/huggingface");
  HubSettings settings{
      .endpoint = variable({"HF_ENDPOINT"}).value_or("https://huggingface.co"),
      .token = read_token(hf_home),
      .cache = expand_home(variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}).value_or(hf_home + "/hub")),
      .offline = is_true(variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}).value_or("")),
  };
  if (!settings.endpoint.starts_with("https://") && !settings.endpoint.starts_with("http://")) {
    fail("HF_ENDPOINT must start with https:// or http://, but is '{}'", settings.endpoint);
  }
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  if (const auto timeout = variable({"HF_HUB_DOWNLOAD_TIMEOUT"})) {
    settings.silence_limit = parse_timeout(*timeout);
  }
  return settings;
}

}  // namespace cleave
