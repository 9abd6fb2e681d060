#include "cluster/planner/planner.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "base/error.h"
#include "base/numbers.h"

namespace cleave::planner {
namespace {

// Of a process, besides weights and cache.
constexpr double kWorkingBytes = 100 << 20;

// In flight on one attention worker; the simulation holds them all.
constexpr int kMaxSimulatedTokens = 1 << 24;

constexpr int kMaxLocalWorkers = 16;
constexpr int kMaxSearchedCounts = 128;
constexpr size_t kFinalists = 3;

// A smaller gain is within the model's error, and not worth more processes.
constexpr double kWorthwhileGain = 1.05;

using Predictor = Outcome (*)(const Trial&);

std::string gigabytes(double bytes) { return fmt::format("{:.2f} GB", bytes / 1e9); }

std::string lack(const char* who, double needed, const Machines& machines) {
  if (needed <= machines.memory_bytes) return "";
  return fmt::format("{} needs {} and has {}", who, gigabytes(needed), gigabytes(machines.memory_bytes));
}

// Candidates that miss the goal are ranked by how near they come.
bool is_better(const Candidate& a, const Candidate& b) {
  const auto rank = [](const Candidate& c) {
    return std::tuple(c.fits(), c.meets_goal,
                      c.meets_goal ? c.outcome.tokens_per_second : -c.outcome.token_seconds);
  };
  return rank(a) > rank(b);
}

class Planner {
 public:
  Planner(const ModelShape& model, const Hardware& hardware, const Question& question)
      : model_(model),
        hardware_(hardware),
        question_(question),
        expert_side_(hardware.expert_machines.value_or(hardware.machines)),
        request_bytes_(request_bytes(model, question.workload)) {}

  Plan plan() const {
    std::vector<Candidate> ranked;
    for (const auto& [attention, experts] : worker_counts()) {
      ranked.push_back(splits(attention, experts, estimate).front());
    }
    std::ranges::stable_sort(ranked, is_better);
    ranked.resize(std::min(ranked.size(), kFinalists));

    Plan plan;
    for (const Candidate& finalist : ranked) {
      if (!finalist.fits() && !plan.splits.empty()) break;
      std::ranges::move(splits(finalist.attention_workers, finalist.expert_workers, simulate),
                        std::back_inserter(plan.splits));
    }
    std::ranges::stable_sort(plan.splits, is_better);
    plan.unsplit = unsplit(plan.splits.front());
    plan.verdict = judge(plan.splits.front(), plan.unsplit);
    return plan;
  }

 private:
  static Verdict judge(const Candidate& split, const Candidate& unsplit) {
    if (!unsplit.fits()) return split.fits() ? Verdict::split_to_fit : Verdict::nothing_fits;
    if (!is_better(split, unsplit)) return Verdict::do_not_split;
    if (unsplit.meets_goal) {
      const bool pays =
          split.outcome.tokens_per_second >= kWorthwhileGain * unsplit.outcome.tokens_per_second;
      return pays ? Verdict::split_pays : Verdict::do_not_split;
    }
    const bool is_nearer = kWorthwhileGain * split.outcome.token_seconds <= unsplit.outcome.token_seconds;
    return split.meets_goal || is_nearer ? Verdict::split_for_goal : Verdict::do_not_split;
  }

  static std::vector<int> counts(std::optional<int> given, int most, int step) {
    if (given) return {*given};
    step *= ceil_div(std::max(1, most / step), kMaxSearchedCounts);
    std::vector<int> all;
    for (int count = most; count > 0; count -= step) all.push_back(count);
    return all;
  }

  // Off one machine, a worker is a whole machine or an accelerator, and the sides take whole machines.
  std::vector<std::pair<int, int>> worker_counts() const {
    const Machines& machines = hardware_.machines;
    const std::optional<int> attention = question_.attention_workers;
    const std::optional<int> experts = question_.expert_workers;
    std::vector<std::pair<int, int>> pairs;
    if (hardware_.is_local()) {
      const int most = std::clamp(machines.cores, 2, kMaxLocalWorkers);
      for (const int m : counts(attention, most - 1, 1)) {
        for (const int n : counts(experts, std::max(1, most - m), 1)) {
          if (attention || m == 1 || m + n <= most) pairs.emplace_back(m, n);
        }
      }
    } else if (hardware_.expert_machines) {
      for (const int n : counts(experts, expert_side_.processors(), expert_side_.processors_each())) {
        const int m = attention.value_or(machines.processors());
        if (m <= machines.processors() && n <= expert_side_.processors()) pairs.emplace_back(m, n);
      }
    } else {
      const int all = machines.processors();
      const int step = machines.count > 1 ? machines.processors_each() : 1;
      for (const int n : counts(attention && !experts ? all - *attention : experts, all - step, step)) {
        const int m = attention.value_or(all - n);
        if (m > 0 && n > 0 && m + n <= all) pairs.emplace_back(m, n);
      }
    }
    if (pairs.empty()) {
      const int all = machines.processors() + (hardware_.expert_machines ? expert_side_.processors() : 0);
      fail("each worker needs a machine or an accelerator of its own side, and the hardware has too few: {}",
           all);
    }
    return pairs;
  }

  // With each number of micro-batches, best first.
  std::vector<Candidate> splits(int attention, int experts, Predictor predict) const {
    Deployment deployment{.attention_workers = attention,
                          .expert_workers = experts,
                          .lockstep = question_.lockstep,
                          .attention_side = hardware_.machines,
                          .expert_side = expert_side_,
                          .share_machine = hardware_.is_local(),
                          .link = hardware_.link(),
                          .fp8_wire = question_.fp8_wire};
    Candidate candidate{attention, experts};
    const double own = model_.attention_bytes + kWorkingBytes;
    const double share = expert_share(experts) + kWorkingBytes;
    const double least = own + static_cast<double>(request_bytes_);
    double free = hardware_.machines.memory_bytes - own;
    if (deployment.share_machine) {
      const double all_experts = model_.expert_bytes + experts * kWorkingBytes;
      candidate.misfit = lack("the machine", all_experts + attention * least, hardware_.machines);
      free = (hardware_.machines.memory_bytes - all_experts) / attention - own;
    } else {
      candidate.processors = attention + experts;
      candidate.misfit = lack("an expert worker", share, expert_side_);
      if (candidate.fits()) candidate.misfit = lack("an attention worker", least, hardware_.machines);
    }
    if (!candidate.fits()) return {candidate};

    std::vector<Candidate> found;
    for (const int micro_batches : {1, 2}) {
      if (question_.micro_batches.value_or(micro_batches) != micro_batches) continue;
      deployment.micro_batches = candidate.micro_batches = micro_batches;
      found.push_back(load(candidate, deployment, free, question_.concurrency, predict));
    }
    std::ranges::stable_sort(found, is_better);
    return found;
  }

  // Experts are not cut, so the fullest of so many hosts has a little more than its part.
  double expert_share(int hosts) const {
    double experts = 0;
    for (const LayerGroup& group : model_.groups) experts += group.count * group.shape.experts;
    return model_.expert_bytes * std::ceil(experts / hosts) / experts;
  }

  // A server on each machine that `split` uses. Requests are shared out by memory bandwidth.
  Candidate unsplit(const Candidate& split) const {
    std::vector<Machines> pools{hardware_.machines};
    if (hardware_.expert_machines) {
      pools[0].count = ceil_div(split.attention_workers, pools[0].processors_each());
      pools.push_back(expert_side_);
      pools[1].count = ceil_div(split.expert_workers, pools[1].processors_each());
    } else {
      pools[0].count = ceil_div(split.processors, pools[0].processors_each());
    }
    Candidate all{.servers = 0, .processors = 0, .meets_goal = true};
    for (const Machines& pool : pools) all.processors += pool.processors();
    const auto misfit = [&](const Machines& pool) {
      return lack(pool.accelerators > 0 ? "an accelerator" : "a machine",
                  unsplit_bytes(pool) + static_cast<double>(request_bytes_), pool);
    };
    std::erase_if(pools, [&](const Machines& pool) { return !misfit(pool).empty(); });
    if (pools.empty()) return {.processors = all.processors, .misfit = misfit(hardware_.machines)};

    std::ranges::stable_sort(pools, std::greater(),
                             [](const Machines& pool) { return pool.rates.bandwidth; });
    double bandwidth = 0;
    for (const Machines& pool : pools) bandwidth += pool.processors() * pool.rates.bandwidth;
    for (const Machines& pool : pools) {
      std::optional<int> requests;
      if (question_.concurrency) {
        const double part = *question_.concurrency * pool.processors() * pool.rates.bandwidth / bandwidth;
        requests = std::min(*question_.concurrency - all.concurrency, static_cast<int>(std::ceil(part)));
        if (*requests == 0) continue;
      }
      add_servers(all, pool, requests);
    }
    return all;
  }

  double unsplit_bytes(const Machines& pool) const {
    return model_.attention_bytes + expert_share(pool.processors_each()) + kWorkingBytes;
  }

  void add_servers(Candidate& all, const Machines& pool, std::optional<int> requests) const {
    const Deployment deployment{.attention_workers = pool.processors_each(),
                                .expert_workers = pool.processors_each(),
                                .together = true,
                                .lockstep = true,
                                .attention_side = pool,
                                .expert_side = pool,
                                .link = hardware_.link()};
    const Candidate one =
        load({}, deployment, pool.memory_bytes - unsplit_bytes(pool),
             requests ? std::optional(ceil_div(*requests, pool.count)) : std::nullopt, simulate);
    // Machines that are too slow for the goal are left idle rather than spoil it.
    if (all.servers > 0 && all.meets_goal && !one.meets_goal && !requests) return;
    const int concurrency = requests.value_or(one.concurrency * pool.count);
    const double rate =
        all.outcome.tokens_per_second + one.outcome.tokens_per_second * concurrency / one.concurrency;
    if (one.outcome.token_seconds >= all.outcome.token_seconds) {
      std::tie(all.outcome, all.streams, all.cache_bytes, all.free_bytes) =
          std::tie(one.outcome, one.streams, one.cache_bytes, one.free_bytes);
    }
    all.outcome.tokens_per_second = rate;
    all.concurrency += concurrency;
    all.servers += pool.count;
    all.meets_goal = all.meets_goal && one.meets_goal;
  }

  // Under the given concurrency, or else the highest that meets the goal.
  Candidate load(Candidate candidate, const Deployment& deployment, double free_bytes,
                 std::optional<int> concurrency, Predictor predict) const {
    const Workload& workload = question_.workload;
    const int workers = deployment.attention_workers;
    candidate.free_bytes = std::max(request_bytes_, static_cast<uint64_t>(free_bytes));
    const auto under = [&](int requests) {
      candidate.concurrency = requests;
      candidate.streams = ceil_div(requests, workers);
      if (candidate.streams > most_simulated()) {
        fail("{} requests of this length on one worker are more than the limit of {} tokens in flight",
             candidate.streams, kMaxSimulatedTokens);
      }
      candidate.cache_bytes =
          std::min(candidate.free_bytes, std::min(candidate.streams, workload.max_num_seqs) * request_bytes_);
      candidate.outcome = predict({model_, deployment, workload, candidate.cache_bytes, requests});
      candidate.meets_goal = candidate.outcome.token_seconds <= question_.token_seconds.value_or(INFINITY);
      return candidate;
    };
    if (concurrency) return under(*concurrency);

    int missed = static_cast<int>(std::min<uint64_t>(
        candidate.free_bytes / request_bytes_,
        std::min({workload.max_num_seqs, workload.max_num_batched_tokens, most_simulated()})));
    if (Candidate full = under(missed * workers); full.meets_goal) return full;
    Candidate met = under(workers);
    if (!met.meets_goal) return under(1);
    while (missed > std::max(met.streams + 1, met.streams * 21 / 20)) {
      const int middle = std::max(met.streams + 1, static_cast<int>(std::sqrt(1.0 * met.streams * missed)));
      if (under(middle * workers).meets_goal) {
        met = candidate;
      } else {
        missed = middle;
      }
    }
    return met;
  }

  int most_simulated() const {
    return kMaxSimulatedTokens / (question_.workload.input_len + question_.workload.output_len);
  }

  const ModelShape& model_;
  const Hardware& hardware_;
  const Question& question_;
  Machines expert_side_;
  uint64_t request_bytes_;
};

}  // namespace

void check_question(const ModelShape& model, const Question& question) {
  const int64_t length = int64_t{question.workload.input_len} + question.workload.output_len;
  const int limit = std::min(model.max_positions, kMaxSimulatedTokens);
  if (length > limit) {
    fail("--input-len and --output-len make {} tokens, but the context is at most {}", length, limit);
  }
  if (question.workload.output_len < 2)
    fail("--output-len must be at least 2, to have a time between tokens");
}

Plan make_plan(const ModelShape& model, const Hardware& hardware, const Question& question) {
  check_question(model, question);
  return Planner(model, hardware, question).plan();
}

}  // namespace cleave::planner
