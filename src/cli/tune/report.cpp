#include "cli/tune/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/json.h"
#include "tune/saved_tuning.h"

namespace cleave::tune {
namespace {

constexpr int kJsonVersion = 1;

// An operation's part of one step.
struct Line {
  std::string_view name;
  double calls, milliseconds, share;
  double gigabytes_per_second, of_read_ceiling;
  double giga_operations_per_second, of_arithmetic_ceiling;
};

// A multiply-add counts as two.
double giga_operations(double multiply_adds) { return 2 * multiply_adds / 1e9; }

Line line_for(std::string_view name, const Cost& cost, const WorkloadProfile& profile,
              const Ceilings& ceilings) {
  const double steps = profile.workload.steps;
  const double rate = cost.seconds > 0 ? 1 / cost.seconds : 0;
  Seconds at_ceilings = 0;
  for (int kind = 0; kind < kArithmetics; ++kind)
    at_ceilings += cost.multiply_adds[kind] / ceilings.multiply_adds[kind];
  return {name,
          static_cast<double>(cost.calls) / steps,
          1e3 * cost.seconds / steps,
          cost.seconds / profile.meter.total().seconds,
          cost.bytes * rate / 1e9,
          cost.bytes * rate / ceilings.read_bytes,
          giga_operations(std::accumulate(cost.multiply_adds.begin(), cost.multiply_adds.end(), 0.0)) * rate,
          at_ceilings * rate};
}

// Of the operations that ran, then of the whole step.
std::vector<Line> lines_for(const WorkloadProfile& profile, const Ceilings& ceilings) {
  std::vector<Line> lines;
  for (size_t i = 0; i < kOperationNames.size(); ++i) {
    const Cost& cost = profile.meter.costs[i];
    if (cost.calls > 0 || static_cast<Operation>(i) == Operation::rest)
      lines.push_back(line_for(kOperationNames[i], cost, profile, ceilings));
  }
  lines.push_back(line_for("step", profile.meter.total(), profile, ceilings));
  return lines;
}

double tokens_per_second(const WorkloadProfile& profile) {
  const Workload& workload = profile.workload;
  return workload.sequences * workload.tokens * workload.steps / profile.meter.total().seconds;
}

Json line_json(const Line& line) {
  return {{"calls", line.calls},
          {"ms", line.milliseconds},
          {"share", line.share},
          {"gb_per_second", line.gigabytes_per_second},
          {"of_read_ceiling", line.of_read_ceiling},
          {"gop_per_second", line.giga_operations_per_second},
          {"of_arithmetic_ceiling", line.of_arithmetic_ceiling}};
}

Json begin_report(const Conditions& conditions) {
  return {{"version", kJsonVersion}, {"conditions", conditions_json(conditions)}};
}

Json knobs_json(const Tuning& tuning) {
  Json json;
  for (const Knob& knob : knobs()) json[knob.name] = tuning.*knob.value;
  return json;
}

// A row for each step, and a column for each workload.
std::string steps_table(const std::vector<Step>& steps, const std::vector<std::string>& workloads) {
  std::string text =
      fmt::format("  {:<22}{:>8}{:>9} {:>13}\n", "knob", "from", "to", fmt::join(workloads, " "));
  for (const Step& step : steps) {
    text += fmt::format("  {:<22}{:>8}{:>9} ", step.knob, step.from, step.to);
    for (const std::string& workload : workloads) {
      const auto effect = std::ranges::find(step.effects, workload, &Effect::workload);
      text += effect == step.effects.end() ? fmt::format("{:>13} ", "-")
                                           : fmt::format("{:>+12.1f}%{}", 100 * effect->gain,
                                                         effect->low > 0 || effect->high < 0 ? ' ' : '?');
    }
    text += '\n';
  }
  return text + "Each figure is a gain in speed; one with a ? is within the noise.\n";
}

std::string text_of(const Json& report) {
  return report.dump(2, ' ', true, Json::error_handler_t::replace) + '\n';
}

std::string_view what_is_left(const Campaign& campaign) {
  if (campaign.finished) return "none is left";
  if (campaign.trials.empty())
    return "no trial came to an end: allow more --minutes, or name fewer --workloads";
  return campaign.file ? "another run goes on with the rest" : "more are left";
}

}  // namespace

std::string profile_table(const Conditions& conditions, const Tuning& tuning, const Profile& profile) {
  std::string text = fmt::format("{}\nTuning: {}\nCeilings: read {:.1f} GB/s", describe(conditions),
                                 describe(tuning), profile.ceilings.read_bytes / 1e9);
  for (int kind = 0; kind < kArithmetics; ++kind) {
    text += fmt::format(", {} {:.0f} GOP/s", kArithmeticNames[kind],
                        giga_operations(profile.ceilings.multiply_adds[kind]));
  }
  text += '\n';
  for (const WorkloadProfile& measured : profile.workloads) {
    text += fmt::format("\n{}: {}, {:.1f} tokens/s (median of {} runs)\n", measured.workload.name,
                        describe(measured.workload), tokens_per_second(measured), measured.runs);
    text += fmt::format("  {:<10}{:>6}{:>10}{:>8}{:>8}{:>9}{:>8}{:>9}\n", "operation", "calls", "ms", "share",
                        "GB/s", "ceiling", "GOP/s", "ceiling");
    for (const Line& line : lines_for(measured, profile.ceilings)) {
      text += fmt::format("  {:<10}{:>6.0f}{:>10.3f}{:>7.1f}%", line.name, line.calls, line.milliseconds,
                          100 * line.share);
      if (line.gigabytes_per_second > 0) {
        text += fmt::format("{:>8.1f}{:>8.0f}%{:>8.0f}{:>8.0f}%", line.gigabytes_per_second,
                            100 * line.of_read_ceiling, line.giga_operations_per_second,
                            100 * line.of_arithmetic_ceiling);
      }
      text += '\n';
    }
  }
  return text;
}

std::string profile_json(const Conditions& conditions, const Tuning& tuning, const Profile& profile) {
  Json report = begin_report(conditions);
  report["knobs"] = knobs_json(tuning);
  report["ceilings"]["read_gb_per_second"] = profile.ceilings.read_bytes / 1e9;
  for (int kind = 0; kind < kArithmetics; ++kind) {
    report["ceilings"][fmt::format("{}_gop_per_second", kArithmeticNames[kind])] =
        giga_operations(profile.ceilings.multiply_adds[kind]);
  }
  for (const WorkloadProfile& measured : profile.workloads) {
    const Workload& workload = measured.workload;
    std::vector<Line> lines = lines_for(measured, profile.ceilings);
    Json entry{{"sequences", workload.sequences},
               {"tokens", workload.tokens},
               {"depth", workload.depth},
               {"runs", measured.runs},
               {"tokens_per_second", tokens_per_second(measured)},
               {"step", line_json(lines.back())}};
    lines.pop_back();
    for (const Line& line : lines) entry["operations"][line.name] = line_json(line);
    report["workloads"][workload.name] = entry;
  }
  return text_of(report);
}

std::string outcome_table(const Conditions& conditions, const Outcome& outcome) {
  std::string text = describe(conditions) + '\n';
  for (const Effect& effect : outcome.effects)
    text += fmt::format("  {}, {} pairs\n", describe(effect), effect.pairs);
  return text + fmt::format("{}: {}\n", verdict_name(outcome.verdict), outcome.reason);
}

std::string outcome_json(const Conditions& conditions, const Outcome& outcome) {
  Json report = begin_report(conditions);
  report["verdict"] = verdict_name(outcome.verdict);
  report["reason"] = outcome.reason;
  report["effects"] = effects_json(outcome.effects);
  return text_of(report);
}

std::string search_table(const Campaign& campaign) {
  const Record& record = campaign.record;
  const auto accepted = std::ranges::count(campaign.trials, Verdict::accepted,
                                           [](const Trial& trial) { return trial.outcome.verdict; });
  return fmt::format(
      "{}\n{}Accepted {} of the {} changes tried; {}.\nTuning: {}\n{}\n", describe(record.conditions),
      record.steps.empty() ? "" : steps_table(record.steps, campaign.workloads), accepted,
      campaign.trials.size(), what_is_left(campaign), describe(record.tuning()),
      campaign.file ? "Saved in " + campaign.file->string() : "Not saved, since --tuning is off");
}

std::string ablation_table(const Campaign& campaign) {
  std::vector<Step> steps(campaign.trials.size());
  std::ranges::transform(campaign.trials, steps.begin(), &Trial::step);
  return fmt::format("{}\nTuning: {}\n{}{}", describe(campaign.record.conditions),
                     describe(campaign.record.tuning()), steps_table(steps, campaign.workloads),
                     campaign.finished ? "" : "Stopped before the last knob; --minutes allows more time.\n");
}

std::string campaign_json(const Campaign& campaign) {
  Json report = begin_report(campaign.record.conditions);
  report["knobs"] = knobs_json(campaign.record.tuning());
  report["file"] = campaign.file ? Json(campaign.file->string()) : Json();
  report["finished"] = campaign.finished;
  Json& trials = report["trials"] = Json::array();
  for (const Trial& trial : campaign.trials) {
    trials.push_back(step_json(trial.step()));
    trials.back()["verdict"] = verdict_name(trial.outcome.verdict);
  }
  return text_of(report);
}

}  // namespace cleave::tune
