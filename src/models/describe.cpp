#include "models/describe.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

#include "checkpoint/quantization.h"
#include "models/family.h"
#include "models/gguf_model.h"

namespace cleave {
namespace {

const Family& find_family(const Settings& config) {
  const std::string model_type = config.text("model_type");
  std::set<std::string_view> supported;
  for (const Family* family : families()) {
    if (family->model_type == model_type) return *family;
    supported.insert(family->model_type);
  }
  config.reject("model_type", fmt::format("the supported ones are {}", fmt::join(supported, ", ")));
}

// The settings that transformers honours in every family, and we in none.
void reject_unsupported(const Settings& config) {
  const std::vector<std::string> classes = config.texts("architectures");
  const auto generates = [](const std::string& name) { return name.ends_with("ForCausalLM"); };
  if (!classes.empty() && std::ranges::none_of(classes, generates)) {
    config.reject("architectures", "only models that generate text (ForCausalLM) are supported");
  }
  const std::string activation = config.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") config.reject("hidden_act", "only silu is supported");
  if (!config.flag("is_causal", true)) config.reject("is_causal", "only causal models are supported");
  if (config.is_set("per_layer_config")) config.reject("per_layer_config", "this setting is unsupported");
}

ModelSpec describe_transformers(Settings config, Inventory* inventory) {
  const Family& family = find_family(config);
  reject_unsupported(config);
  config.add_defaults(family.defaults);
  PositionEncoding positions = rope_from_config(config, read_head_size(config));
  const ModelSource source{
      .config = std::move(config), .positions = std::move(positions), .inventory = inventory};
  ModelSpec model = family.describe(ModelBuilder(source));
  model.family = family.model_type;
  return model;
}

}  // namespace

ModelSpec describe_config(const Json& config) {
  const Settings settings("config.json", config);
  read_quantization(settings);
  return describe_transformers(settings, nullptr);
}

ModelSpec describe_model(const Checkpoint& checkpoint) {
  Inventory inventory(checkpoint);
  const std::string config_file = (checkpoint.path() / "config.json").string();
  ModelSpec model = checkpoint.format() == CheckpointFormat::gguf
                        ? describe_gguf(checkpoint, inventory)
                        : describe_transformers({config_file, checkpoint.metadata()}, &inventory);
  inventory.check_all_claimed();
  return model;
}

}  // namespace cleave
