#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <random>

#include "base/log.h"
#include "cli/bench/report.h"
#include "cli/command.h"

namespace cleave {
namespace {

constexpr int kMaxConcurrency = 4096;
constexpr int kMaxRequests = 1'000'000;
constexpr int kMaxTokens = 10'000'000;
constexpr int kMinDefaultRequests = 16;
constexpr int kDefaultRequestsPerStream = 4;

class BenchCommand final : public Command {
 public:
  std::vector<Flag> flags() override {
    return {
        {"--url", "The server", "URL", [this](const std::string& url) { target_.url = bench::base_url(url); },
         target_.url},
        text_flag("--model", "The model's name; by default the first that the server lists", target_.model),
        text_flag("--api-key", "Sent as a bearer token", target_.api_key),
        choice_flag("--endpoint", "The route to measure", target_.endpoint, {"chat", "completions"}),
        integer_flag("--requests", "How many to measure; by default 4 x the concurrency, and at least 16",
                     requests_, 1, kMaxRequests),
        integer_flag("--concurrency", "Most requests in flight; by default 1, or 4096 with --rate",
                     concurrency_, 1, kMaxConcurrency),
        number_flag("--rate", "Mean arrivals a second, at random intervals", workload_.rate, 0.001, 1e6),
        integer_flag("--input-len", "Words in each prompt, about a token each", workload_.input_len, 1,
                     kMaxTokens),
        integer_flag("--output-len", "Tokens in each answer", workload_.output_len, 1, kMaxTokens),
        switch_flag("--allow-eos", "Let answers end early, for servers that reject ignore_eos",
                    target_.allow_eos),
        integer_flag("--warmup", "Requests to send first, unmeasured", workload_.warmup, 0, kMaxRequests),
        integer_flag("--seed", "Repeats a run's prompts and arrivals; by default a new one", seed_, 0),
        integer_flag("--timeout", "Seconds after which a request has failed", target_.timeout_seconds, 1,
                     1'000'000),
        switch_flag("--json", "Print the results as JSON", json_),
    };
  }

  int run() override {
    workload_.concurrency = concurrency_.value_or(workload_.rate ? kMaxConcurrency : 1);
    workload_.requests = requests_.value_or(
        std::max(kMinDefaultRequests, kDefaultRequestsPerStream * concurrency_.value_or(1)));
    // With a fixed default, a second run would measure the server's prefix cache.
    workload_.seed = seed_.value_or(static_cast<int>(std::random_device()() >> 1));
    if (target_.model.empty()) target_.model = bench::discover_model(target_);

    log::info("Measuring {} requests to {}", workload_.requests, target_.url);
    const bench::Summary summary = bench::summarize(workload_, bench::run_workload(target_, workload_));
    fmt::print("{}", (json_ ? bench::as_json : bench::as_table)(target_, workload_, summary));
    return summary.failures.empty() ? EXIT_SUCCESS : EXIT_FAILURE;
  }

 private:
  bench::Target target_{.url = "http://127.0.0.1:8000/v1"};
  bench::Workload workload_{.input_len = 256, .output_len = 64, .warmup = 1};
  std::optional<int> requests_;
  std::optional<int> concurrency_;
  std::optional<int> seed_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_bench_command() { return std::make_unique<BenchCommand>(); }

}  // namespace cleave
