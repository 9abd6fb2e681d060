#include "text/tokenizer_files.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "checkpoint/model_files.h"

namespace cleave {
namespace {

std::string path_of(const Checkpoint& checkpoint, const std::string& file) {
  return checkpoint.path() / file;
}

// Empty if there is no such file.
Json read_object(const Checkpoint& checkpoint, const std::string& file) {
  const std::optional<std::string> text = checkpoint.side_file(file);
  return text ? parse_json_object(*text, path_of(checkpoint, file)) : Json::object();
}

// A token is written as its spelling, or as an object with that as its `content`.
void collect_names(const Json& settings, TokenNames& names) {
  for (const auto& [key, value] : settings.items()) {
    if (key == "extra_special_tokens" && value.is_object()) collect_names(value, names);
    const Json& spelling = value.contains("content") ? value["content"] : value;
    if (key.ends_with("_token") && spelling.is_string()) names[key] = spelling;
  }
}

// The setting is one template, or a list of named ones.
TemplateFiles templates_in(const Checkpoint& checkpoint, const std::string& file) {
  TemplateFiles files{.origin = path_of(checkpoint, file)};
  const Json setting = read_object(checkpoint, file).value("chat_template", Json());
  if (setting.is_string()) {
    files.standard = setting;
    return files;
  }
  for (const Json& entry : setting) {
    if (!entry.contains("name") || !entry.value("template", Json()).is_string()) {
      fail("{}: chat_template must be a string, or a list of objects with a name and a template",
           files.origin);
    }
    if (entry["name"] == "default") files.standard = entry["template"];
    if (entry["name"] == "tool_use") files.tool_use = entry["template"];
  }
  return files;
}

}  // namespace

TokenizerFiles read_tokenizer_files(const Checkpoint& checkpoint) {
  TokenizerFiles files{.origin = path_of(checkpoint, "tokenizer.json")};
  std::optional<std::string> text = checkpoint.side_file("tokenizer.json");
  if (!text) fail("{} is missing; transformers' save_pretrained writes one from older files", files.origin);
  files.tokenizer_json = std::move(*text);

  // As in transformers, the older file wins unless the configuration is new enough to list its added tokens.
  const Json config = read_object(checkpoint, "tokenizer_config.json");
  const Json older = read_object(checkpoint, "special_tokens_map.json");
  const bool config_wins = config.contains("added_tokens_decoder");
  collect_names(config_wins ? older : config, files.names);
  collect_names(config_wins ? config : older, files.names);

  for (const char* name : {"eos_token", "eot_token"}) {
    if (files.names.contains(name)) files.end_tokens.push_back(files.names[name]);
  }
  return files;
}

TemplateFiles read_template_files(const Checkpoint& checkpoint) {
  TemplateFiles files{.origin = path_of(checkpoint, "chat_template.jinja"),
                      .standard = checkpoint.side_file("chat_template.jinja"),
                      .tool_use = checkpoint.side_file("additional_chat_templates/tool_use.jinja")};
  for (const char* file : {"tokenizer_config.json", "chat_template.json"}) {
    if (!files.standard && !files.tool_use) files = templates_in(checkpoint, file);
  }
  return files;
}

}  // namespace cleave
