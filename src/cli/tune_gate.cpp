#include <fmt/core.h>

#include <charconv>
#include <cstdlib>

#include "base/log.h"
#include "base/strings.h"
#include "cli/command.h"
#include "cli/tune/report.h"
#include "cli/tune/setup_flags.h"
#include "cli/tune/time_limit.h"
#include "tune/build_contest.h"
#include "tune/saved_tuning.h"
#include "tune/tuning_contest.h"

namespace cleave {
namespace {

using namespace tune;

// 1 and 2 are taken, by errors and bad usage.
int status_for(Verdict verdict) {
  return verdict == Verdict::accepted ? EXIT_SUCCESS : 2 + static_cast<int>(verdict);
}

// They are checked only where they are applied, since another build may have other knobs.
Flag set_flag(std::vector<std::string>& target) {
  Flag flag = list_flag("--set", "Changes a knob of the candidate; repeatable", target);
  flag.value_name = "KNOB=VALUE";
  return flag;
}

Tuning tuning_for(const std::string& setting, const std::vector<std::string>& changes,
                  const Conditions& conditions) {
  Tuning tuning = find_record(setting, conditions).tuning();
  for (const std::string& change : changes) {
    const size_t equals = change.find('=');
    const char* last = change.data() + change.size();
    int64_t value = 0;
    const auto [end, error] = std::from_chars(change.data() + (equals + 1), last, value);
    if (equals == std::string::npos || error != std::errc() || end != last)
      fail("--set: expected KNOB=VALUE with a whole number, got '{}'", change);
    set_knob(tuning, lowercase(change.substr(0, equals)), value);
  }
  return tuning;
}

class GateCommand final : public Command {
 public:
  std::vector<Flag> flags() override {
    std::vector<Flag> flags = setup_flags_.flags();
    Flag candidate_tuning = tuning_flag(candidate_tuning_);
    candidate_tuning.name = "--candidate-tuning";
    candidate_tuning.help = "The candidate's; by default the same as --tuning, which is the baseline's";
    flags.insert(flags.end(),
                 {text_flag("--baseline", "The build of cleave to beat; by default this one", baseline_),
                  text_flag("--candidate", "The build of cleave to judge; by default this one", candidate_),
                  candidate_tuning, set_flag(changes_), time_limit_.flag(),
                  switch_flag("--json", "Print the verdict as JSON", json_)});
    return flags;
  }

  int run() override {
    if (candidate_tuning_.empty()) candidate_tuning_ = setup_flags_.tuning();
    const bool compares_builds = !baseline_.empty() || !candidate_.empty();
    if (!compares_builds && changes_.empty() && candidate_tuning_ == setup_flags_.tuning())
      fail("there is nothing to compare: give --baseline, --candidate, --candidate-tuning or --set");
    const Setup setup = setup_flags_.open();
    const Conditions conditions = conditions_of(setup);
    const StopRequest stop = time_limit_.start();
    const std::unique_ptr<Contest> contest =
        compares_builds ? two_builds(setup, stop) : two_tunings(setup, conditions);
    const Outcome outcome = judge(*contest, names_of(setup.workloads), Purpose::explain, stop);
    fmt::print("{}", (json_ ? outcome_json : outcome_table)(conditions, outcome));
    return TimeLimit::signal_status().value_or(status_for(outcome.verdict));
  }

 private:
  std::unique_ptr<Contest> two_tunings(const Setup& setup, const Conditions& conditions) const {
    const Tuning baseline = tuning_for(setup_flags_.tuning(), {}, conditions);
    const Tuning candidate = tuning_for(candidate_tuning_, changes_, conditions);
    if (!same_at_load(baseline, candidate)) check_room(setup, 2);
    log::info("Baseline: {}; candidate: {}", describe(baseline), describe(candidate));
    auto contest = std::make_unique<TuningContest>(setup);
    contest->enter(baseline, candidate);
    return contest;
  }

  std::unique_ptr<Contest> two_builds(const Setup& setup, const StopRequest& stop) const {
    check_room(setup, 2);
    const auto build = [&](const std::string& program, const std::string& tuning,
                           const std::vector<std::string>& changes) {
      Build made{program.empty() ? "/proc/self/exe" : std::filesystem::absolute(program).string(),
                 {"cleave", "tune", "--contestant", "--tuning=" + tuning}};
      for (const std::string& change : changes) made.arguments.push_back("--set=" + change);
      for (std::string& word : setup_flags_.arguments_for(setup)) made.arguments.push_back(std::move(word));
      return made;
    };
    return make_build_contest(
        {build(baseline_, setup_flags_.tuning(), {}), build(candidate_, candidate_tuning_, changes_)},
        setup.workloads, stop);
  }

  SetupFlags setup_flags_;
  TimeLimit time_limit_;
  std::string baseline_, candidate_, candidate_tuning_;
  std::vector<std::string> changes_;
  bool json_ = false;
};

// One side of a gate between builds.
class ContestantCommand final : public Command {
 public:
  std::vector<Flag> flags() override {
    std::vector<Flag> flags = setup_flags_.flags();
    flags.push_back(set_flag(changes_));
    return flags;
  }

  int run() override {
    const Setup setup = setup_flags_.open();
    const Tuning tuning = tuning_for(setup_flags_.tuning(), changes_, conditions_of(setup));
    log::info("{} runs {}", std::filesystem::read_symlink("/proc/self/exe").string(), describe(tuning));
    answer_contest(setup, tuning);
    return EXIT_SUCCESS;
  }

 private:
  SetupFlags setup_flags_;
  std::vector<std::string> changes_;
};

}  // namespace

std::unique_ptr<Command> make_tune_gate_command() { return std::make_unique<GateCommand>(); }
std::unique_ptr<Command> make_tune_contestant_command() { return std::make_unique<ContestantCommand>(); }

}  // namespace cleave
