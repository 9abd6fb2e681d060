#include <fmt/core.h>

#include <cstdlib>

#include "cli/command.h"
#include "cli/tune/report.h"
#include "cli/tune/setup_flags.h"
#include "tune/saved_tuning.h"

namespace cleave {
namespace {

class BenchKernelsCommand final : public Command {
 public:
  std::vector<Flag> flags() override {
    std::vector<Flag> flags = setup_flags_.flags();
    flags.push_back(
        number_flag("--seconds", "How long to repeat each workload; by default 2", seconds_, 0, 3600));
    flags.push_back(switch_flag("--json", "Print the results as JSON", json_));
    return flags;
  }

  int run() override {
    const tune::Setup setup = setup_flags_.open();
    const tune::Conditions conditions = tune::conditions_of(setup);
    const Tuning tuning = tune::find_record(setup_flags_.tuning(), conditions).tuning();
    const tune::Profile profile = tune::take_profile(setup, tuning, seconds_.value_or(2));
    fmt::print("{}", (json_ ? tune::profile_json : tune::profile_table)(conditions, tuning, profile));
    return EXIT_SUCCESS;
  }

 private:
  tune::SetupFlags setup_flags_;
  std::optional<double> seconds_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_bench_kernels_command() { return std::make_unique<BenchKernelsCommand>(); }

}  // namespace cleave
