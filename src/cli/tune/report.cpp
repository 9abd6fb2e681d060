#include "cli/tune/report.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <numeric>

#include "base/json.h"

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

Json begin_report(const Conditions& conditions, const Tuning& tuning) {
  Json report{{"version", kJsonVersion}};
  for (size_t i = 0; i < conditions.size(); ++i) report["conditions"][kConditionNames[i]] = conditions[i];
  for (const Knob& knob : knobs()) report["knobs"][knob.name] = tuning.*knob.value;
  return report;
}

std::string text_of(const Json& report) {
  return report.dump(2, ' ', true, Json::error_handler_t::replace) + '\n';
}

}  // namespace

std::string profile_table(const Conditions& conditions, const Profile& profile) {
  std::string text =
      fmt::format("{}\nCeilings: read {:.1f} GB/s", describe(conditions), profile.ceilings.read_bytes / 1e9);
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
  Json report = begin_report(conditions, tuning);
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

}  // namespace cleave::tune
