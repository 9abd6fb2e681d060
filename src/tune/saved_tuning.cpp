#include "tune/saved_tuning.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <cstdlib>

#include "base/log.h"

namespace cleave::tune {
namespace {

namespace fs = std::filesystem;

// By the XDG rules, a path that is not absolute counts as none.
std::optional<fs::path> cache_folder() {
  for (const auto& [variable, below] : {std::pair("XDG_CACHE_HOME", ""), {"HOME", ".cache"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value == '/') return fs::path(value) / below / "cleave/tuning";
  }
  return std::nullopt;
}

bool is_present(const std::optional<fs::path>& path) {
  std::error_code unreachable;
  return path && fs::exists(*path, unreachable);
}

}  // namespace

std::optional<fs::path> record_path(const std::string& setting, const Conditions& conditions) {
  if (setting == "off") return std::nullopt;
  if (setting != "auto") return setting;
  const std::optional<fs::path> folder = cache_folder();
  if (!folder) return std::nullopt;
  const std::string key = describe(conditions);
  return *folder / fmt::format("{:016x}.json", XXH3_64bits(key.data(), key.size()));
}

Record find_record(const std::string& setting, const Conditions& conditions) {
  const std::optional<fs::path> path = record_path(setting, conditions);
  if (!path || (setting == "auto" && !is_present(path))) return {conditions};
  return read_record(*path, conditions);
}

Tuning find_tuning(const std::string& setting, const ModelParts& parts, const std::string& kernels,
                   int threads) {
  // Telling which model this is takes a read of most of its tensors, which those who never tune are spared.
  if (setting == "off" || (setting == "auto" && !is_present(cache_folder()))) return {};
  const Conditions conditions = conditions_here(parts, kernels, threads);
  try {
    const Tuning tuning = find_record(setting, conditions).tuning();
    if (tuning != Tuning{})
      log::info("Tuned by {}: {}", record_path(setting, conditions)->string(), describe(tuning));
    return tuning;
  } catch (const Error& error) {
    if (setting != "auto" && dynamic_cast<const OtherConditions*>(&error) == nullptr) throw;
    log::warning("{}; going on without it", error.what());
    return {};
  }
}

std::string describe(const Tuning& tuning) {
  std::vector<std::string> changed;
  for (const Knob& knob : knobs()) {
    if (tuning.*knob.value != Tuning{}.*knob.value)
      changed.push_back(fmt::format("{}={}", knob.name, tuning.*knob.value));
  }
  return changed.empty() ? "the defaults" : fmt::format("{}", fmt::join(changed, ", "));
}

}  // namespace cleave::tune
