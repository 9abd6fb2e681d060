#include "cli/tune/setup_flags.h"

#include <algorithm>
#include <array>
#include <sstream>

#include "base/error.h"
#include "base/format_size.h"
#include "base/host.h"
#include "models/describe.h"

namespace cleave::tune {
namespace {

constexpr std::array<std::string_view, 7> kEngineFlags{
    "MODEL", "--quantize", "--kv-cache-dtype", "--kernels", "--threads", "--tuning", "--log-level"};

Flag workloads_flag(std::vector<std::string>& target) {
  const std::vector<std::string> names = names_of(standard_workloads());
  Flag flag = index_flag("--workloads", "Which to run, separated by commas; by default all", names,
                         [names, &target](size_t index) { target.push_back(names[index]); });
  flag.set = [add = flag.set](const std::string& list) {
    std::istringstream words(list + ',');
    for (std::string word; std::getline(words >> std::ws, word, ',');) add(word);
  };
  flag.repeatable = true;
  return flag;
}

}  // namespace

std::vector<Flag> SetupFlags::flags() {
  std::vector<Flag> flags = engine_flags_.flags();
  std::erase_if(flags, [](const Flag& flag) {
    return std::ranges::find(kEngineFlags, flag.name) == kEngineFlags.end();
  });
  flags.push_back(workloads_flag(workloads_));
  flags.push_back(integer_flag(
      "--depth", "Context of the long workloads; by default 4096, if the model has it", depth_, 1));
  for (Flag& flag : flags) {
    if (flag.name == "MODEL" || flag.name == "--tuning") continue;
    flag.set = [this, name = flag.name, set = flag.set](const std::string& value) {
      set(value);
      given_.push_back(fmt::format("{}={}", name, value));
    };
  }
  return flags;
}

Setup SetupFlags::open() const {
  const EngineOptions options = engine_flags_.options();
  const std::shared_ptr<const Checkpoint> checkpoint =
      open_checkpoint(locate_model(options.model, {[](const ModelPreview&) {}, options.download_progress}));
  const auto parts =
      std::make_shared<const ModelParts>(describe_model(*checkpoint), checkpoint, options.precision);
  Setup setup{parts, choose_kernels(options.kernels), options.threads ? *options.threads : usable_cores(),
              choose_workloads(workloads_, depth_, parts->model().max_positions)};
  check_room(setup, 1);
  return setup;
}

std::vector<std::string> SetupFlags::arguments_for(const Setup& setup) const {
  std::vector<std::string> arguments = given_;
  arguments.push_back(std::filesystem::absolute(setup.parts->checkpoint().path()));
  return arguments;
}

void check_room(const Setup& setup, int copies) {
  if (const uint64_t needed = copies * rig_bytes(setup), available = available_memory(); needed > available) {
    fail("{} in memory: the weights and the cache need {}, and {} is available",
         copies == 1 ? "the model does not fit" : "two copies of the model do not fit", format_size(needed),
         format_size(available));
  }
}

Conditions conditions_of(const Setup& setup) {
  return conditions_here(*setup.parts, setup.kernels, setup.threads);
}

}  // namespace cleave::tune
