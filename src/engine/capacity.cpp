#include "engine/capacity.h"

#include <string>

#include "base/error.h"
#include "base/log.h"
#include "scheduler/footprint.h"

namespace cleave {
namespace {

// The tokenizer, activations and the server itself.
constexpr uint64_t kWorkingBytes = uint64_t{150} << 20;

std::string size(uint64_t bytes) {
  const auto value = static_cast<double>(bytes);
  if (bytes >= 1 << 30) return fmt::format("{:.2f} GiB", value / (1 << 30));
  if (bytes >= 1 << 20) return fmt::format("{:.1f} MiB", value / (1 << 20));
  return fmt::format("{} bytes", bytes);
}

}  // namespace

void check_weights_fit(uint64_t weight_bytes, uint64_t available_bytes) {
  if (available_bytes >= kWorkingBytes && weight_bytes <= available_bytes - kWorkingBytes) return;
  fail(
      "the model does not fit in memory: it needs {} for its weights and {} to work in, and {} is available; "
      "free some memory, or choose a smaller or quantized model",
      size(weight_bytes), size(kWorkingBytes), size(available_bytes));
}

uint64_t cache_budget(const EngineOptions& options, uint64_t left_bytes) {
  const uint64_t budget = options.kv_cache_memory.value_or(left_bytes / 2);
  if (budget > left_bytes) {
    log::warning(
        "--kv-cache-memory is {}, but the weights leave only {}: a full cache will run out of memory",
        size(budget), size(left_bytes));
  }
  return budget;
}

int wanted_context(const EngineOptions& options, int max_positions) {
  const int wanted = options.max_model_len.value_or(max_positions);
  if (wanted < 1 || wanted > max_positions) {
    fail("--max-model-len is {}, but the model's context is from 1 to {} tokens", wanted, max_positions);
  }
  return wanted;
}

int fitting_context(const EngineOptions& options, int wanted, const StateSpec& state, uint64_t budget_bytes) {
  const int chunk_tokens = options.max_num_batched_tokens;
  const int fitting = longest_sequence(state, budget_bytes, chunk_tokens, wanted);
  if (fitting == wanted) return wanted;
  const std::string cause =
      fmt::format("a context of {} tokens needs a cache of {}, and the cache of {} holds {} tokens", wanted,
                  size(peak_bytes(state, 0, wanted, chunk_tokens)), size(budget_bytes), fitting);
  if (fitting == 0) fail("{}; raise --kv-cache-memory", cause);
  if (options.max_model_len) fail("{}; lower --max-model-len or raise --kv-cache-memory", cause);
  log::warning("lowering the context to {} tokens: {}; --kv-cache-memory raises it", fitting, cause);
  return fitting;
}

}  // namespace cleave
