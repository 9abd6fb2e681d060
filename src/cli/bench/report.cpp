#include "cli/bench/report.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <utility>

#include "base/json.h"
#include "cli/terminal_text.h"

namespace cleave::bench {
namespace {

constexpr int kJsonVersion = 1;
constexpr size_t kMaxFailuresInTable = 20;
constexpr std::array kStatisticNames{"mean", "p50", "p90", "p99", "max"};

// Interpolates between neighbours, as NumPy does.
double quantile(const std::vector<double>& sorted, double fraction) {
  const double rank = fraction * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<size_t>(rank);
  return std::lerp(sorted[below], sorted[std::min(below + 1, sorted.size() - 1)], rank - std::floor(rank));
}

std::array<double, kStatisticNames.size()> statistics(const std::vector<double>& sorted) {
  return {std::accumulate(sorted.begin(), sorted.end(), 0.0) / static_cast<double>(sorted.size()),
          quantile(sorted, 0.5), quantile(sorted, 0.9), quantile(sorted, 0.99), sorted.back()};
}

std::vector<Latency> latencies_of(const std::vector<Sample>& samples) {
  Latency first{"ttft", "Time to first token"};
  Latency gaps{"itl", "Inter-token latency"};
  Latency per_token{"tpot", "Time per output token"};
  Latency whole{"e2e", "End-to-end latency"};
  const auto add = [](Latency& latency, double seconds) { latency.milliseconds.push_back(seconds * 1000); };
  for (const Sample& sample : samples) {
    if (!sample.error.empty()) continue;
    add(whole, sample.seconds);
    const std::vector<double>& times = sample.chunk_times;
    if (times.empty()) continue;
    add(first, times.front());
    for (size_t i = 1; i < times.size(); ++i) add(gaps, times[i] - times[i - 1]);
    if (sample.output_tokens() > 1) {
      add(per_token, (sample.seconds - times.front()) / static_cast<double>(sample.output_tokens() - 1));
    }
  }
  std::vector<Latency> latencies{std::move(first), std::move(gaps), std::move(per_token), std::move(whole)};
  for (Latency& latency : latencies) std::ranges::sort(latency.milliseconds);
  return latencies;
}

std::vector<std::string> warnings_of(const Workload& workload, const std::vector<Sample>& samples) {
  std::vector<std::string> warnings;
  const auto warn = [&](const char* what, const auto& applies) {
    const auto count =
        std::ranges::count_if(samples, [&](const Sample& s) { return s.error.empty() && applies(s); });
    if (count > 0) warnings.push_back(fmt::format("{} of the requests {}", count, what));
  };
  warn("had no usage, so their prompts are not counted and each chunk counts as one token",
       [](const Sample& s) { return !s.usage; });
  warn("gave another number of tokens than --output-len",
       [&](const Sample& s) { return s.usage && s.usage->completion_tokens != workload.output_len; });
  warn("streamed no text, so they have no time to first token",
       [](const Sample& s) { return s.chunk_times.empty(); });
  warn("were served mostly from a prefix cache; another --seed gives new prompts",
       [](const Sample& s) { return s.usage && 2 * s.usage->cached_tokens > s.usage->prompt_tokens; });
  return warnings;
}

double per_second(int64_t count, const Summary& summary) {
  return static_cast<double>(count) / summary.seconds;
}

std::string latency_rows(const std::vector<Latency>& latencies) {
  std::string rows = fmt::format("{:<22}", "Milliseconds");
  for (const char* name : kStatisticNames) rows += fmt::format("{:>11}", name);
  for (const Latency& latency : latencies) {
    if (latency.milliseconds.empty()) continue;
    rows += fmt::format("\n{:<22}", latency.title);
    for (const double value : statistics(latency.milliseconds)) rows += fmt::format("{:>11.1f}", value);
  }
  return rows + '\n';
}

}  // namespace

Summary summarize(const Workload& workload, const Run& run) {
  Summary summary{.seconds = run.seconds,
                  .latencies = latencies_of(run.samples),
                  .warnings = warnings_of(workload, run.samples)};
  for (int index = 0; index < std::ssize(run.samples); ++index) {
    const Sample& sample = run.samples[index];
    if (!sample.error.empty()) {
      summary.failures.push_back({index, sample.error});
      continue;
    }
    ++summary.succeeded;
    summary.tokens.completion_tokens += sample.output_tokens();
    summary.tokens.prompt_tokens += sample.usage.value_or(Usage()).prompt_tokens;
    summary.tokens.cached_tokens += sample.usage.value_or(Usage()).cached_tokens;
  }
  return summary;
}

std::string as_table(const Target& target, const Workload& workload, const Summary& summary) {
  const Usage& tokens = summary.tokens;
  std::string text = fmt::format("{} at {} ({})\n", target.model, target.url, target.endpoint);
  text += fmt::format("Concurrency {}{}, input {}, output {}, seed {}\n\n", workload.concurrency,
                      workload.rate ? fmt::format(" at most, {} arrivals/s", *workload.rate) : "",
                      workload.input_len, workload.output_len, workload.seed);
  text += fmt::format("Requests       {} succeeded, {} failed in {:.2f} s ({:.2f}/s)\n", summary.succeeded,
                      summary.failures.size(), summary.seconds, per_second(summary.succeeded, summary));
  if (summary.succeeded > 0) {
    text += fmt::format("Prompt tokens  {} ({:.1f}/s), {} of them cached\n", tokens.prompt_tokens,
                        per_second(tokens.prompt_tokens, summary), tokens.cached_tokens);
    text += fmt::format("Output tokens  {} ({:.1f}/s)\n\n", tokens.completion_tokens,
                        per_second(tokens.completion_tokens, summary));
    text += latency_rows(summary.latencies);
  }
  if (!summary.warnings.empty() || !summary.failures.empty()) text += '\n';
  for (const std::string& warning : summary.warnings) text += fmt::format("Warning: {}\n", warning);
  const size_t shown = std::min(summary.failures.size(), kMaxFailuresInTable);
  for (size_t i = 0; i < shown; ++i) {
    text += fmt::format("Request {} failed: {}\n", summary.failures[i].request, summary.failures[i].error);
  }
  if (shown < summary.failures.size()) {
    text += fmt::format("{} more failed; --json lists them all\n", summary.failures.size() - shown);
  }
  return terminal_text(text);
}

std::string as_json(const Target& target, const Workload& workload, const Summary& summary) {
  const Usage& tokens = summary.tokens;
  Json report{{"version", kJsonVersion},
              {"url", target.url},
              {"model", target.model},
              {"endpoint", target.endpoint},
              {"requests", workload.requests},
              {"concurrency", workload.concurrency},
              {"rate", workload.rate ? Json(*workload.rate) : Json()},
              {"input_len", workload.input_len},
              {"output_len", workload.output_len},
              {"seed", workload.seed},
              {"seconds", summary.seconds},
              {"succeeded", summary.succeeded},
              {"failed", summary.failures.size()},
              {"prompt_tokens", tokens.prompt_tokens},
              {"cached_tokens", tokens.cached_tokens},
              {"output_tokens", tokens.completion_tokens},
              {"requests_per_second", per_second(summary.succeeded, summary)},
              {"prompt_tokens_per_second", per_second(tokens.prompt_tokens, summary)},
              {"output_tokens_per_second", per_second(tokens.completion_tokens, summary)}};
  for (const Latency& latency : summary.latencies) {
    Json& entry = report[fmt::format("{}_ms", latency.key)];
    if (latency.milliseconds.empty()) continue;
    entry["count"] = latency.milliseconds.size();
    const auto values = statistics(latency.milliseconds);
    for (size_t i = 0; i < values.size(); ++i) entry[kStatisticNames[i]] = values[i];
  }
  report["warnings"] = summary.warnings;
  report["failures"] = Json::array();
  for (const Failure& failure : summary.failures) {
    report["failures"].push_back({{"request", failure.request}, {"error", failure.error}});
  }
  return report.dump(2, ' ', true, Json::error_handler_t::replace) + '\n';
}

}  // namespace cleave::bench
