#include <unistd.h>

#include <algorithm>
#include <future>
#include <utility>

#include "base/error.h"
#include "base/host.h"
#include "blocks/mixer.h"
#include "device/device.h"
#include "engine/capacity.h"
#include "engine/engine_parts.h"
#include "engine/split.h"
#include "models/describe.h"
#include "quantize/quantized_checkpoint.h"
#include "tune/saved_tuning.h"

namespace cleave {
namespace {

void check_options(const EngineOptions& options) {
  const auto check = [](const char* flag, int value, int least) {
    if (value < least) fail("{} must be at least {}, but is {}", flag, least, value);
  };
  check("--threads", options.threads.value_or(1), 1);
  check("--max-num-seqs", options.max_num_seqs, 1);
  check("--max-num-batched-tokens", options.max_num_batched_tokens, 1);
  check("--max-queued-seqs", options.max_queued_seqs, 0);
  check_cache_size(options);
  check_split(options.split);
}

std::unique_ptr<Checkpoint> find_checkpoint(const EngineOptions& options) {
  const auto approve = [&](const ModelPreview& preview) {
    const std::optional<DType> target = options.precision.weights;
    // What a GGUF file shrinks to is not known before it has come.
    uint64_t weights = target ? 0 : preview.weight_bytes;
    uint64_t activations = 0;
    if (preview.config != nullptr) {
      const ModelSpec model = describe_config(*preview.config);
      wanted_context(options, model.max_positions);
      activations = step_bytes(model, options.max_num_batched_tokens);
      if (target) weights = std::min(preview.weight_bytes, quantize::quantized_bytes(model, *target));
    }
    if (!options.split.is_open()) memory_left(weights, activations, available_memory());
  };
  return open_checkpoint(locate_model(options.model, {approve, options.download_progress}));
}

std::vector<TokenId> end_tokens(std::vector<TokenId> tokens, const Tokenizer& tokenizer, int vocab_size) {
  tokens.insert(tokens.end(), tokenizer.end_tokens().begin(), tokenizer.end_tokens().end());
  // The model cannot produce a token that it has no logit for.
  std::erase_if(tokens, [&](TokenId token) { return token < 0 || token >= vocab_size; });
  return tokens;
}

// Completes `info`, whose context is the one wanted until then.
std::unique_ptr<Runner> start_whole(const EngineOptions& options, const ModelParts& parts, ModelInfo& info) {
  const ModelSpec& model = parts.model();
  const uint64_t activations = step_bytes(model, options.max_num_batched_tokens);
  info.kv_cache_bytes =
      cache_budget(options, memory_left(info.weight_bytes, activations, available_memory()));
  const StateSpec state = state_of(model);
  info.max_model_len = fitting_context(options, info.max_model_len, state, info.kv_cache_bytes);
  const Tuning tuning = tune::find_tuning(options.tuning, parts, info.kernels, info.threads);
  return start_local_runner(
      load_worker(model, parts.checkpoint(),
                  {.threads = info.threads, .kernels = info.kernels, .tuning = tuning}),
      {state, info.kv_cache_bytes, options.max_num_seqs, options.max_num_batched_tokens},
      {.id = 1,
       .name = "server",
       .pid = getpid(),
       .threads = info.threads,
       .ready = true,
       .weight_bytes = info.weight_bytes,
       .room_bytes = info.kv_cache_bytes});
}

EngineParts load_parts(const EngineOptions& options) {
  const std::shared_ptr<const Checkpoint> checkpoint = find_checkpoint(options);
  const auto served =
      std::make_shared<const ModelParts>(describe_model(*checkpoint), checkpoint, options.precision);
  const ModelSpec& model = served->model();
  if (options.precision.weights) quantize::log_quantized(*checkpoint, model, *options.precision.weights);
  GenerationDefaults defaults = generation_defaults(*checkpoint);
  EngineParts parts{.info = {.family = model.family,
                             .kernels = choose_kernels(options.kernels),
                             .threads = options.threads ? *options.threads : usable_cores(),
                             .vocab_size = model.vocab_size,
                             .max_model_len = wanted_context(options, model.max_positions),
                             .weight_bytes = served->checkpoint().weight_bytes(),
                             .default_sampling = std::move(defaults.sampling)},
                    .make_detokenizer = make_detokenizer};
  auto text = std::async(std::launch::async, [&] {
    parts.tokenizer = load_tokenizer(*checkpoint, model.vocab_size);
    parts.chat_template = load_chat_template(*checkpoint, parts.tokenizer, options.chat_template);
  });
  parts.runner = options.split.is_split() ? start_split(options, served, parts.info)
                                          : start_whole(options, *served, parts.info);
  text.get();
  parts.end_tokens = end_tokens(std::move(defaults.end_tokens), *parts.tokenizer, model.vocab_size);
  return parts;
}

}  // namespace

std::unique_ptr<Engine> load_engine(const EngineOptions& options, const std::string& served_name) {
  check_options(options);
  return start_engine(load_parts(options), options, served_name);
}

}  // namespace cleave
