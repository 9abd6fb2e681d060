#include "engine/local_engine.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "engine/answer.h"
#include "engine/metrics.h"
#include "engine/validate.h"
#include "scheduler/scheduler.h"

namespace cleave {
namespace {

Seconds now() {
  return std::chrono::duration<Seconds>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

class LocalEngine final : public Engine {
 public:
  LocalEngine(EngineParts parts, const EngineOptions& options, const std::string& served_name);
  ~LocalEngine() override;

  const ModelInfo& info() const override { return parts_.info; }
  const std::shared_ptr<const Tokenizer>& tokenizer() const override { return parts_.tokenizer; }
  const ChatTemplate* chat_template() const override { return parts_.chat_template.get(); }
  SubmissionId submit(std::vector<Request> requests, UpdateHandler handler) override;
  void cancel(SubmissionId submission) override;
  std::string metrics() const override { return metrics_.render(unfinished_); }

 private:
  // A submission's sequences are numbered consecutively, and the first number is the submission's too.
  struct Job {
    SubmissionId submission;
    std::shared_ptr<const UpdateHandler> handler;
    Answer answer;
    Timeline timeline;
  };
  using Jobs = std::map<SequenceId, Job>;

  struct Arrival {
    SequenceRequest sequence;
    Job job;
  };

  // All that other threads have asked for since the engine's thread last looked.
  struct Inbox {
    std::vector<Arrival> arrivals;
    std::vector<SubmissionId> cancellations;
    bool stop = false;
  };

  std::span<const TokenId> end_tokens(const Request& request) const;
  Arrival prepare(Request request, int index, std::shared_ptr<const UpdateHandler> handler) const;

  void run();
  Inbox take_inbox();
  std::vector<Progress> step();
  void advance(Progress progress);
  Jobs::iterator interrupt(Jobs::iterator job, FinishReason reason, const std::string& error);
  void deliver(Jobs::iterator job, Update update);

  EngineParts parts_;
  Metrics metrics_;
  Scheduler scheduler_;  // like jobs_, only for the engine's thread
  Jobs jobs_;
  size_t capacity_;  // sequences, running and queued
  std::atomic<size_t> unfinished_ = 0;

  std::mutex mutex_;  // guards the next two
  Inbox inbox_;
  SequenceId next_id_ = 1;
  std::condition_variable wake_;
  std::thread thread_;
};

LocalEngine::LocalEngine(EngineParts parts, const EngineOptions& options, const std::string& served_name)
    : parts_(std::move(parts)),
      metrics_(served_name, parts_.info.kv_cache_bytes),
      scheduler_({.state = parts_.worker->state_spec(),
                  .budget_bytes = parts_.info.kv_cache_bytes,
                  .max_sequences = options.max_num_seqs,
                  .max_step_tokens = options.max_num_batched_tokens}),
      capacity_(static_cast<size_t>(scheduler_.seats()) + options.max_queued_seqs) {
  parts_.worker->reserve_state(parts_.info.kv_cache_bytes);
  thread_ = std::thread([this] { run(); });
}

LocalEngine::~LocalEngine() {
  {
    const std::lock_guard lock(mutex_);
    inbox_.stop = true;
  }
  wake_.notify_one();
  thread_.join();
}

SubmissionId LocalEngine::submit(std::vector<Request> requests, UpdateHandler handler) {
  if (requests.empty()) refuse("prompt", "there must be at least one prompt");
  if (requests.size() > capacity_) {
    refuse("n", "the request asks for {} sequences, and the server takes at most {} at once", requests.size(),
           capacity_);
  }
  for (const Request& request : requests) validate(request, parts_.info, end_tokens(request));

  const auto shared_handler = std::make_shared<const UpdateHandler>(std::move(handler));
  std::vector<Arrival> arrivals;
  arrivals.reserve(requests.size());
  for (Request& request : requests) {
    arrivals.push_back(prepare(std::move(request), static_cast<int>(arrivals.size()), shared_handler));
  }

  const std::lock_guard lock(mutex_);
  if (inbox_.stop) throw Overloaded("the server is shutting down");
  if (unfinished_ + arrivals.size() > capacity_) {
    throw Overloaded(
        fmt::format("the queue is full: the server takes at most {} sequences at once", capacity_));
  }
  unfinished_ += arrivals.size();
  const SubmissionId submission = next_id_;
  for (Arrival& arrival : arrivals) {
    arrival.sequence.id = next_id_++;
    arrival.job.submission = submission;
    inbox_.arrivals.push_back(std::move(arrival));
  }
  wake_.notify_one();
  return submission;
}

void LocalEngine::cancel(SubmissionId submission) {
  const std::lock_guard lock(mutex_);
  inbox_.cancellations.push_back(submission);
  wake_.notify_one();
}

std::span<const TokenId> LocalEngine::end_tokens(const Request& request) const {
  return request.ignore_eos ? std::span<const TokenId>() : parts_.end_tokens;
}

LocalEngine::Arrival LocalEngine::prepare(Request request, int index,
                                          std::shared_ptr<const UpdateHandler> handler) const {
  const std::span<const TokenId> ends = end_tokens(request);
  const auto context = request.continues_prompt ? request.prompt : std::span<const TokenId>();
  Answer answer(request, index, ends,
                parts_.make_detokenizer(parts_.tokenizer, context, request.skip_special_tokens));
  request.sampling.stop_tokens.insert(request.sampling.stop_tokens.end(), ends.begin(), ends.end());

  const auto prompt_tokens = static_cast<int>(request.prompt.size());
  const int room = parts_.info.max_model_len - prompt_tokens;
  const Seconds arrival = now();
  return {{.start = {std::move(request.sampling), std::move(request.prompt), prompt_tokens},
           .max_length = prompt_tokens + std::min(room, request.max_tokens.value_or(room)),
           .priority = request.priority,
           .cache_scope = std::move(request.cache_scope),
           .arrival = arrival},
          {0, std::move(handler), std::move(answer), {.prompt_tokens = prompt_tokens, .arrival = arrival}}};
}

void LocalEngine::run() {
  for (;;) {
    Inbox inbox = take_inbox();
    for (Arrival& arrival : inbox.arrivals) {
      jobs_.emplace(arrival.sequence.id, std::move(arrival.job));
      scheduler_.add(std::move(arrival.sequence));
    }
    for (const SubmissionId submission : inbox.cancellations) {
      auto job = jobs_.lower_bound(submission);
      while (job != jobs_.end() && job->second.submission == submission)
        job = interrupt(job, FinishReason::cancelled, "");
    }
    if (inbox.stop) break;
    if (!scheduler_.has_work()) continue;
    for (Progress& progress : step()) advance(std::move(progress));
  }
  while (!jobs_.empty()) interrupt(jobs_.begin(), FinishReason::error, "the server is shutting down");
}

LocalEngine::Inbox LocalEngine::take_inbox() {
  std::unique_lock lock(mutex_);
  wake_.wait(lock, [&] {
    return scheduler_.has_work() || inbox_.stop || !inbox_.arrivals.empty() || !inbox_.cancellations.empty();
  });
  return std::exchange(inbox_, {.stop = inbox_.stop});
}

std::vector<Progress> LocalEngine::step() {
  const StepPlan& plan = scheduler_.plan(now());
  metrics_.record(scheduler_.stats());
  StepResult result;
  try {
    result = parts_.worker->run(plan);
  } catch (const std::exception& error) {
    log::error("a step of {} sequences failed: {}", plan.chunks.size(), error.what());
    return scheduler_.fail(fmt::format("the model's step failed: {}", error.what()));
  }
  return scheduler_.complete(std::move(result), now());
}

void LocalEngine::advance(Progress progress) {
  const auto job = jobs_.find(progress.sequence);
  job->second.timeline.admitted = progress.admitted;
  Update update;
  try {
    update = job->second.answer.advance(std::move(progress));
  } catch (const std::exception& error) {
    update = job->second.answer.interrupt(FinishReason::error,
                                          fmt::format("cannot decode the answer: {}", error.what()));
  }
  deliver(job, std::move(update));
}

LocalEngine::Jobs::iterator LocalEngine::interrupt(Jobs::iterator job, FinishReason reason,
                                                   const std::string& error) {
  const auto next = std::next(job);
  deliver(job, job->second.answer.interrupt(reason, error));
  return next;
}

// The books are closed before the handler hears of a finish, so that its next request finds the room free.
void LocalEngine::deliver(Jobs::iterator job, Update update) {
  const SubmissionId submission = job->second.submission;
  const std::shared_ptr<const UpdateHandler> handler = job->second.handler;
  metrics_.record(job->second.timeline, update, now());
  if (update.finish) {
    scheduler_.remove(job->first);
    jobs_.erase(job);
    --unfinished_;
    metrics_.record(scheduler_.stats());
  }
  try {
    (*handler)(std::move(update));
  } catch (const std::exception& error) {
    log::error("cancelling a request whose handler failed: {}", error.what());
    cancel(submission);
  }
}

}  // namespace

std::unique_ptr<Engine> start_local_engine(EngineParts parts, const EngineOptions& options,
                                           const std::string& served_name) {
  return std::make_unique<LocalEngine>(std::move(parts), options, served_name);
}

}  // namespace cleave
