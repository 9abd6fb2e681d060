#include "cluster/planner/simulate.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "scheduler/footprint.h"
#include "scheduler/scheduler.h"

namespace cleave::planner {
namespace {

// As many requests as `cleave bench` sends by default, unless that would take long to simulate.
constexpr int kRequestsPerStream = 4;
constexpr int kMinRequests = 16;
constexpr double kAffordableChunks = 3e5;

// In a longer answer, a step that only decodes stands for several.
constexpr int kMaxDecodeSteps = 256;

int active_workers(const Trial& trial) {
  return std::min(trial.deployment.attention_workers, trial.concurrency);
}
int streams(const Trial& trial) { return ceil_div(trial.concurrency, trial.deployment.attention_workers); }

int seats(const Trial& trial) {
  const uint64_t fitting = trial.cache_bytes / request_bytes(trial.model, trial.workload);
  return static_cast<int>(std::min<uint64_t>(fitting, std::min({streams(trial), trial.workload.max_num_seqs,
                                                                trial.workload.max_num_batched_tokens})));
}

// The server's rate, from the busiest worker's.
double all_workers(const Trial& trial, double rate) { return rate * trial.concurrency / streams(trial); }

class Simulation {
 public:
  explicit Simulation(const Trial& trial)
      : trial_(trial),
        workload_(trial.workload),
        stride_(ceil_div(workload_.output_len, kMaxDecodeSteps)),
        // The scheduler does not see the tokens that are skipped, so their pages cannot limit it.
        scheduler_(
            {.state = trial.model.state,
             .budget_bytes = usable_cache(),
             .max_sequences = stride_ > 1 || workload_.decode_only ? seats(trial) : workload_.max_num_seqs,
             .max_step_tokens = step_tokens()}) {}

  Outcome run() {
    const int requests = request_count();
    while (sent_ < streams(trial_)) send();
    for (int ended = 0; ended < requests;) {
      for (const Progress& progress : step()) {
        Stream& stream = streams_.at(progress.sequence);
        if (stream.tokens++ == 0) stream.first_token = now_;
        if (stream.tokens < workload_.output_len) continue;
        outcome_.first_token_seconds += (stream.first_token - stream.arrival) / requests;
        outcome_.token_seconds += (now_ - stream.first_token) / (workload_.output_len - 1) / requests;
        scheduler_.remove(progress.sequence);
        streams_.erase(progress.sequence);
        ++ended;
        if (sent_ < requests) send();
      }
    }
    const int counted = workload_.output_len - (workload_.decode_only ? 1 : 0);
    outcome_.tokens_per_second = all_workers(trial_, 1.0 * requests * counted / now_);
    outcome_.attention_busy /= now_;
    outcome_.experts_busy /= now_;
    return outcome_;
  }

 private:
  struct Stream {
    Seconds arrival = 0;
    Seconds first_token = 0;
    int tokens = 0;
    int skipped = 0;  // of those
  };

  int length() const { return workload_.input_len + workload_.output_len; }

  // Prompts that cost nothing all go in one step, so that decoding is at full batch from the start.
  int step_tokens() const {
    return workload_.decode_only ? seats(trial_) * workload_.input_len : workload_.max_num_batched_tokens;
  }

  // More would only hold prompts that no request shares. Free prompts need room to be computed whole.
  uint64_t usable_cache() const {
    const uint64_t wanted = streams(trial_) * peak_bytes(trial_.model.state, 0, length(), step_tokens());
    return workload_.decode_only ? wanted : std::min(wanted, trial_.cache_bytes);
  }

  int request_count() const {
    if (workload_.decode_only) return streams(trial_);
    const double steps =
        1.0 * workload_.output_len / stride_ + 1.0 * seats(trial_) * workload_.input_len / step_tokens();
    const int waves = std::max(kRequestsPerStream, ceil_div(kMinRequests, trial_.concurrency));
    return streams(trial_) *
           std::clamp(static_cast<int>(kAffordableChunks / steps / streams(trial_)), 2, waves);
  }

  void send() {
    const int id = sent_++;
    scheduler_.add({.id = static_cast<SequenceId>(id),
                    .start = {.history = std::vector<TokenId>(workload_.input_len, id),
                              .prompt_tokens = workload_.input_len},
                    .max_length = length(),
                    .arrival = now_});
    streams_[id].arrival = now_;
  }

  std::vector<Progress> step() {
    const StepPlan& plan = scheduler_.plan(now_);
    StepResult result;
    std::vector<Span> spans;
    int skip = stride_ - 1;
    for (const Chunk& chunk : plan.chunks) {
      result.chunks.push_back({.sequence = chunk.sequence});
      if (chunk.sample) result.chunks.back().token = 0;
      const Stream& stream = streams_.at(chunk.sequence);
      const auto tokens = static_cast<int>(chunk.tokens.size());
      const bool decodes = stream.tokens > 0 && chunk.sample && tokens == 1;
      skip = decodes ? std::min(skip, workload_.output_len - stream.tokens - 1) : 0;
      if (decodes || !workload_.decode_only)
        spans.push_back({chunk.position + stream.skipped, tokens, chunk.sample});
    }
    for (const Chunk& chunk : plan.chunks) {
      Stream& stream = streams_.at(chunk.sequence);
      stream.tokens += skip;
      stream.skipped += skip;
    }

    const StepTime time = step_time(trial_.model, trial_.deployment, active_workers(trial_), spans);
    std::vector<Progress> progress = scheduler_.complete(std::move(result), now_ + time.seconds);
    now_ += (1 + skip) * time.seconds;
    outcome_.attention_busy += (1 + skip) * time.attention_busy;
    outcome_.experts_busy += (1 + skip) * time.experts_busy;
    return progress;
  }

  const Trial& trial_;
  const Workload& workload_;
  int stride_;
  Scheduler scheduler_;
  std::unordered_map<SequenceId, Stream> streams_;
  int sent_ = 0;
  Seconds now_ = 0;
  Outcome outcome_;
};

}  // namespace

uint64_t request_bytes(const ModelShape& model, const Workload& workload) {
  return peak_bytes(model.state, 0, workload.input_len + workload.output_len,
                    workload.max_num_batched_tokens);
}

Outcome simulate(const Trial& trial) { return Simulation(trial).run(); }

Outcome estimate(const Trial& trial) {
  const Workload& workload = trial.workload;
  const auto time = [&](std::span<const Span> spans) {
    return step_time(trial.model, trial.deployment, active_workers(trial), spans).seconds;
  };
  const int batch = seats(trial);
  double prompts = 0;
  const double decode =
      time(std::vector<Span>(batch, {workload.input_len + workload.output_len / 2, 1, true}));
  if (!workload.decode_only) {
    const int chunk = std::min(workload.input_len, workload.max_num_batched_tokens);
    const double chunks = 1.0 * batch * workload.input_len / workload.output_len / chunk;
    prompts = chunks * time(std::vector<Span>{{(workload.input_len - chunk) / 2, chunk}});
  }
  // A stream's own prompt does not interrupt it.
  return {.tokens_per_second = all_workers(trial, batch / (decode + prompts)),
          .token_seconds = decode + prompts * (batch - 1) / batch};
}

}  // namespace cleave::planner
