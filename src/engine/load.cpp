#include <algorithm>
#include <future>
#include <utility>

#include "base/error.h"
#include "base/host.h"
#include "engine/capacity.h"
#include "engine/local_engine.h"
#include "models/describe.h"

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
}

std::unique_ptr<Checkpoint> find_checkpoint(const EngineOptions& options) {
  const auto approve = [&](const ModelPreview& preview) {
    if (preview.config != nullptr) wanted_context(options, describe_config(*preview.config).max_positions);
    check_weights_fit(preview.weight_bytes, available_memory());
  };
  return open_checkpoint(locate_model(options.model, {approve, options.download_progress}));
}

std::vector<TokenId> end_tokens(std::vector<TokenId> tokens, const Tokenizer& tokenizer, int vocab_size) {
  tokens.insert(tokens.end(), tokenizer.end_tokens().begin(), tokenizer.end_tokens().end());
  // The model cannot produce a token that it has no logit for.
  std::erase_if(tokens, [&](TokenId token) { return token < 0 || token >= vocab_size; });
  return tokens;
}

EngineParts load_parts(const EngineOptions& options) {
  const std::unique_ptr<Checkpoint> checkpoint = find_checkpoint(options);
  const ModelSpec model = describe_model(*checkpoint);
  GenerationDefaults defaults = generation_defaults(*checkpoint);
  const int context = wanted_context(options, model.max_positions);
  const uint64_t available = available_memory();
  check_weights_fit(checkpoint->weight_bytes(), available);

  EngineParts parts{.info = {.family = model.family,
                             .threads = options.threads ? *options.threads : usable_cores(),
                             .vocab_size = model.vocab_size,
                             .weight_bytes = checkpoint->weight_bytes(),
                             .kv_cache_bytes = cache_budget(options, checkpoint->weight_bytes(), available),
                             .default_sampling = std::move(defaults.sampling)},
                    .make_detokenizer = make_detokenizer};
  auto text = std::async(std::launch::async, [&] {
    parts.tokenizer = load_tokenizer(*checkpoint);
    parts.chat_template = load_chat_template(*checkpoint, parts.tokenizer, options.chat_template);
  });
  parts.worker = load_worker(model, *checkpoint, {.threads = parts.info.threads, .kernels = options.kernels});
  text.get();

  parts.info.kernels = parts.worker->kernels();
  parts.info.max_model_len =
      fitting_context(options, context, parts.worker->state_spec(), parts.info.kv_cache_bytes);
  parts.end_tokens = end_tokens(std::move(defaults.end_tokens), *parts.tokenizer, model.vocab_size);
  return parts;
}

}  // namespace

std::unique_ptr<Engine> load_engine(const EngineOptions& options, const std::string& served_name) {
  check_options(options);
  return start_local_engine(load_parts(options), options, served_name);
}

}  // namespace cleave
