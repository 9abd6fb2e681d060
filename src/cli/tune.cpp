#include <fmt/core.h>

#include <cstdlib>

#include "base/host.h"
#include "base/log.h"
#include "cli/command.h"
#include "cli/tune/report.h"
#include "cli/tune/setup_flags.h"
#include "cli/tune/time_limit.h"
#include "tune/saved_tuning.h"
#include "tune/tuning_contest.h"

namespace cleave {
namespace {

using namespace tune;

// Comparing two values of a knob that acts at load takes two copies of the weights.
std::vector<Knob> affordable_knobs(const Setup& setup) {
  const bool has_room = 2 * rig_bytes(setup) <= available_memory();
  std::vector<Knob> table;
  for (const Knob& knob : knobs()) {
    if (has_room || !knob.at_load) {
      table.push_back(knob);
    } else {
      log::warning("leaving out {}: there is no memory for a second copy of the model", knob.name);
    }
  }
  return table;
}

class TuneCommand final : public Command {
 public:
  std::vector<Flag> flags() override {
    std::vector<Flag> flags = setup_flags_.flags();
    flags.push_back(time_limit_.flag());
    flags.push_back(
        switch_flag("--ablate", "Change nothing, and show what each optimisation is worth", ablate_));
    flags.push_back(switch_flag("--json", "Print the results as JSON", json_));
    return flags;
  }

  int run() override {
    const Setup setup = setup_flags_.open();
    Campaign campaign{.record = open_record(conditions_of(setup)), .workloads = names_of(setup.workloads)};
    const StopRequest stop = time_limit_.start();
    TuningContest contest(setup);
    const Compare compare = [&](const Tuning& baseline, const Tuning& candidate) {
      contest.enter(baseline, candidate);
      return judge(contest, campaign.workloads, ablate_ ? Purpose::survey : Purpose::decide, stop);
    };
    const TrialHandler done = [&](const Trial& trial) {
      campaign.trials.push_back(trial);
      if (file_) write_record(*file_, campaign.record);
      const bool is_bug = trial.outcome.verdict == Verdict::different_bits;
      log::write(is_bug ? log::Level::warning : log::Level::info,
                 fmt::format("{} ({}) from {} to {}: {}", trial.knob->name, trial.knob->meaning, trial.from,
                             trial.to, trial.outcome.reason));
    };
    const std::vector<Knob> table = affordable_knobs(setup);
    log::info("Starting from {}", describe(campaign.record.tuning()));
    campaign.finished = ablate_ ? ablate(campaign.record.tuning(), table, compare, done)
                                : search(campaign.record, table, compare, done);
    campaign.file = file_;
    fmt::print("{}", (json_ ? campaign_json : ablate_ ? ablation_table : search_table)(campaign));
    return TimeLimit::signal_status().value_or(EXIT_SUCCESS);
  }

 private:
  Record open_record(const Conditions& conditions) {
    const std::string setting = setup_flags_.tuning();
    if (ablate_ || setting == "off") return find_record(setting, conditions);
    file_ = record_path(setting, conditions);
    if (!file_)
      fail("there is no cache folder for the results: set HOME or XDG_CACHE_HOME, or give --tuning FILE");
    Record record{conditions};
    try {
      if (std::filesystem::exists(*file_)) record = read_record(*file_, conditions);
    } catch (const Error& error) {
      fail("{}; it is left as it is: delete it, or give another with --tuning", error.what());
    }
    write_record(*file_, record);  // so that a failure comes before the minutes are spent
    return record;
  }

  SetupFlags setup_flags_;
  TimeLimit time_limit_;
  bool ablate_ = false;
  bool json_ = false;
  std::optional<std::filesystem::path> file_;  // to write to
};

}  // namespace

std::unique_ptr<Command> make_tune_command() { return std::make_unique<TuneCommand>(); }

}  // namespace cleave
