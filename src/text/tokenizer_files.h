#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace cleave {

// From a name such as "bos_token" to the token's spelling.
using TokenNames = std::map<std::string, std::string>;

// A tokenizer as its files describe it.
struct TokenizerFiles {
  std::string origin;  // the file to name in errors
  std::string tokenizer_json;
  TokenNames names;
  std::vector<std::string> end_tokens;
};

struct TemplateFiles {
  std::string origin;
  std::optional<std::string> standard;
  std::optional<std::string> tool_use;  // for conversations with tools, if the model has a second template
};

// From a folder.
TokenizerFiles read_tokenizer_files(const Checkpoint& checkpoint);
TemplateFiles read_template_files(const Checkpoint& checkpoint);

}  // namespace cleave
