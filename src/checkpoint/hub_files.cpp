#include "checkpoint/hub_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "base/error.h"

namespace cleave {
namespace {

constexpr std::array kRequiredFiles{"config.json", "tokenizer.json"};
constexpr std::array kOptionalFiles{"generation_config.json",  "tokenizer_config.json",
                                    "special_tokens_map.json", "added_tokens.json",
                                    "chat_template.jinja",     "chat_template.json"};
constexpr const char* kWholeWeights = "model.safetensors";
constexpr const char* kShardIndex = "model.safetensors.index.json";
constexpr std::array kDefaultQuants{"q4_k_m", "q8_0"};
constexpr std::string_view kGgufExtension = ".gguf";
constexpr std::string_view kFirstPart = "-00001-of-";
constexpr size_t kPartDigits = 5;
constexpr size_t kPartSuffixSize = kFirstPart.size() + kPartDigits;

std::string lower(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

std::string without_extension(const std::string& name) {
  return lower(name).ends_with(kGgufExtension) ? name.substr(0, name.size() - kGgufExtension.size()) : name;
}

// Whether it ends like "-00002-of-00003".
bool is_part(const std::string& stem) {
  if (stem.size() < kPartSuffixSize) return false;
  std::string suffix = stem.substr(stem.size() - kPartSuffixSize);
  std::ranges::replace_if(
      suffix, [](char c) { return c >= '0' && c <= '9'; }, '0');
  return suffix == "-00000-of-00000";
}

// The first file of each GGUF model, by the model's name: the path without part number or extension.
using GgufModels = std::map<std::string, std::string>;

GgufModels gguf_models(const Revision& revision) {
  GgufModels models;
  for (const auto& [name, file] : revision.files) {
    const std::string stem = without_extension(name);
    if (stem == name || lower(name).find("mmproj") != std::string::npos) continue;  // a vision projector
    if (!is_part(stem)) {
      models[stem] = name;  // wins over a split copy of itself
    } else if (const size_t end = stem.size() - kPartSuffixSize; stem.substr(end).starts_with(kFirstPart)) {
      models.emplace(stem.substr(0, end), name);
    }
  }
  return models;
}

// As a whole word, so that Q4_0 is not Q4_0_4_4 and F16 is not BF16.
bool mentions(const std::string& model, const std::string& word) {
  const std::string text = '/' + lower(model) + '/';
  for (size_t at = text.find(word, 1); at != std::string::npos; at = text.find(word, at + 1)) {
    constexpr std::string_view kBefore = "/-._";
    constexpr std::string_view kAfter = "/-.";
    if (kBefore.find(text[at - 1]) != std::string::npos &&
        kAfter.find(text[at + word.size()]) != std::string::npos) {
      return true;
    }
  }
  return false;
}

GgufModels matching(GgufModels models, const std::string& quant) {
  const std::string word = lower(without_extension(quant));
  for (const auto& [model, file] : models) {
    if (lower(model) == word || lower(without_extension(file)) == word) return {{model, file}};
  }
  std::erase_if(models, [&](const auto& entry) { return !mentions(entry.first, word); });
  return models;
}

std::string choose_gguf(const std::string& repository, const std::string& quant, const GgufModels& all) {
  GgufModels chosen = quant.empty() ? all : matching(all, quant);
  for (const char* preferred : kDefaultQuants) {
    if (quant.empty() && chosen.size() != 1) chosen = matching(all, preferred);
  }
  if (chosen.size() == 1) return chosen.begin()->second;

  std::vector<std::string> names;
  for (const auto& [model, file] : quant.empty() || chosen.empty() ? all : chosen) names.push_back(model);
  const std::string cause = quant.empty()    ? "several GGUF models"
                            : chosen.empty() ? "no GGUF model that matches " + quant
                                             : "several GGUF models that match " + quant;
  fail("{0} has {1}. Write {0}:QUANT, with the quantization or the whole name of one of these: {2}",
       repository, cause, fmt::join(names, ", "));
}

std::vector<std::string> gguf_parts(const std::string& first) {
  const std::string stem = without_extension(first);
  std::vector<std::string> parts{first};
  if (!is_part(stem)) return parts;
  const int count = std::stoi(stem.substr(stem.size() - kPartDigits));
  for (int part = 2; part <= count; ++part) {
    parts.push_back(first);
    parts.back().replace(stem.size() - kPartSuffixSize + 1, kPartDigits, fmt::format("{:05}", part));
  }
  return parts;
}

void require(const std::string& repository, const Revision& revision, const std::string& name) {
  if (!revision.files.contains(name)) fail("{} lacks the file {}, which the model needs", repository, name);
}

ModelFiles choose_safetensors(const std::string& repository, const Revision& revision,
                              const ShardReader& read_shards) {
  ModelFiles files;
  for (const char* name : kRequiredFiles) {
    require(repository, revision, name);
    files.side_files.emplace_back(name);
  }
  for (const char* name : kOptionalFiles) {
    if (revision.files.contains(name)) files.side_files.emplace_back(name);
  }
  files.weights = revision.files.contains(kWholeWeights) ? std::vector<std::string>{kWholeWeights}
                                                         : read_shards(kShardIndex);
  return files;
}

}  // namespace

bool is_hash(std::string_view text) {
  return (text.size() == kSha1Digits || text.size() == kSha256Digits) &&
         text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

bool is_safe_file_name(std::string_view name) {
  const std::string path = fmt::format("/{}/", name);
  return std::ranges::none_of(name, [](unsigned char c) { return c < ' ' || c == 0x7f || c == '\\'; }) &&
         std::ranges::none_of(std::array{"//", "/./", "/../"},
                              [&](const char* step) { return path.find(step) != std::string::npos; });
}

ModelFiles choose_model_files(const std::string& repository, const std::string& quant,
                              const Revision& revision, const ShardReader& read_shards) {
  ModelFiles files;
  if (quant.empty() && (revision.files.contains(kWholeWeights) || revision.files.contains(kShardIndex))) {
    files = choose_safetensors(repository, revision, read_shards);
  } else if (const GgufModels models = gguf_models(revision); !models.empty()) {
    files = {.gguf = true, .weights = gguf_parts(choose_gguf(repository, quant, models))};
  } else if (quant.empty()) {
    fail("{} has no weights that Cleave reads: no {}, {} or GGUF file", repository, kWholeWeights,
         kShardIndex);
  } else {
    fail("{} has no GGUF file: leave out ':{}', or name a GGUF repository", repository, quant);
  }
  for (const std::string& name : files.weights) require(repository, revision, name);
  return files;
}

}  // namespace cleave
