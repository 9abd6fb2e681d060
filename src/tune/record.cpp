#include "tune/record.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/byte_source.h"
#include "base/format_size.h"
#include "base/strings.h"
#include "comm/descriptor.h"

namespace cleave::tune {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFormat = "cleave-tuning";
constexpr int kFormatVersion = 1;
constexpr uint64_t kMaxFileBytes = 4 << 20;

const Json& field(const Json& object, std::string_view name, bool (Json::*is_right)() const noexcept,
                  std::string_view kind) {
  const auto found = object.find(name);
  if (found == object.end() || !((*found).*is_right)()) fail("\"{}\" is missing or is not {}", name, kind);
  return *found;
}

const Json& object_at(const Json& object, std::string_view name) {
  return field(object, name, &Json::is_object, "an object");
}
std::string text_at(const Json& object, std::string_view name) {
  return field(object, name, &Json::is_string, "a string");
}
double number_at(const Json& object, std::string_view name) {
  return field(object, name, &Json::is_number, "a number");
}

int count_of(const Json& value, std::string_view name) {
  constexpr int kMost = 1 << 30;
  if (!value.is_number_unsigned() || value.get<uint64_t>() > kMost)
    fail("\"{}\" is not a whole number from 0 to {}", name, kMost);
  return value;
}

int count_at(const Json& object, std::string_view name) {
  return count_of(field(object, name, &Json::is_number, "a number"), name);
}

void check_format(const Json& file) {
  if (text_at(file, "format") != kFormat) fail("its \"format\" is not \"{}\"", kFormat);
  const int version = count_at(file, "version");
  if (version != kFormatVersion) {
    fail("its format is version {}, and this {}Cleave reads version {}", version,
         version > kFormatVersion ? "older " : "", kFormatVersion);
  }
}

Step parse_step(const Json& entry) {
  Step step{text_at(entry, "knob"), count_at(entry, "from"), count_at(entry, "to")};
  Tuning checked;
  set_knob(checked, step.knob, step.to);
  for (const auto& [workload, effect] : object_at(entry, "effects").items()) {
    step.effects.push_back({workload, count_at(effect, "pairs"), number_at(effect, "gain"),
                            number_at(effect, "low"), number_at(effect, "high")});
  }
  return step;
}

Record parse_record(const ByteSource& source, const Conditions& here) {
  if (source.size() > kMaxFileBytes) fail("it is larger than the limit of {}", format_size(kMaxFileBytes));
  std::string text = source.read_all();
  drop_byte_order_mark(text);
  const Json file = parse_json(text);
  check_format(file);
  Record record;
  for (size_t i = 0; i < here.size(); ++i)
    record.conditions[i] = text_at(object_at(file, "conditions"), kConditionNames[i]);
  // Before the steps, which may name knobs that only another version has.
  if (record.conditions != here) {
    throw OtherConditions(fmt::format("the tuning file {} is for other conditions: {}", source.name(),
                                      describe_differences(record.conditions, here)));
  }
  for (const Json& entry : field(file, "steps", &Json::is_array, "a list"))
    record.steps.push_back(parse_step(entry));
  for (const auto& [candidate, times] : object_at(file, "rejections").items())
    record.rejections[candidate] = count_of(times, candidate);
  return record;
}

void replace_file(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  const std::string partial = fmt::format("{}.{}.partial", path.string(), getpid());
  const comm::Descriptor file(open(partial.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  errno = file ? ENOSPC : errno;  // the cause of a short write, which sets none
  if (!file || write(file.get(), text.data(), text.size()) != std::ssize(text) || fsync(file.get()) != 0 ||
      std::rename(partial.c_str(), path.c_str()) != 0) {
    const std::error_code cause(errno, std::generic_category());
    unlink(partial.c_str());
    throw std::system_error(cause);
  }
}

}  // namespace

Tuning Record::tuning() const {
  Tuning tuning;
  for (const Step& step : steps) set_knob(tuning, step.knob, step.to);
  return tuning;
}

void set_knob(Tuning& tuning, const std::string& name, int64_t value) {
  const std::span<const Knob> all = knobs();
  const auto knob = std::ranges::find(all, name, &Knob::name);
  if (knob == all.end()) {
    std::vector<std::string_view> names(all.size());
    std::ranges::transform(all, names.begin(), &Knob::name);
    fail("there is no knob '{}'; there are: {}", name, fmt::join(names, ", "));
  }
  if (std::ranges::find(knob->choices, value) == knob->choices.end())
    fail("{} cannot be {}; its choices are: {}", name, value, fmt::join(knob->choices, ", "));
  tuning.*knob->value = static_cast<int>(value);
}

Record read_record(const fs::path& path, const Conditions& here) {
  try {
    return parse_record(*open_file(path), here);
  } catch (const OtherConditions&) {
    throw;
  } catch (const Error& error) {
    fail("cannot use the tuning file {}: {}", path.string(), error.what());
  }
}

void write_record(const fs::path& path, const Record& record) {
  Json file{{"format", kFormat},
            {"version", kFormatVersion},
            {"conditions", conditions_json(record.conditions)},
            {"steps", Json::array()},
            {"rejections", record.rejections}};
  for (const Step& step : record.steps) file["steps"].push_back(step_json(step));
  try {
    // Through a link, so that it stays one.
    replace_file(fs::weakly_canonical(fs::absolute(path)), file.dump(2) + '\n');
  } catch (const std::system_error& error) {
    fail("cannot write the tuning file {}: {}", path.string(), error.code().message());
  }
}

Json conditions_json(const Conditions& conditions) {
  Json json;
  for (size_t i = 0; i < conditions.size(); ++i) json[kConditionNames[i]] = conditions[i];
  return json;
}

Json effects_json(const std::vector<Effect>& effects) {
  Json json = Json::object();
  for (const Effect& effect : effects)
    json[effect.workload] = {
        {"gain", effect.gain}, {"low", effect.low}, {"high", effect.high}, {"pairs", effect.pairs}};
  return json;
}

Json step_json(const Step& step) {
  return {{"knob", step.knob}, {"from", step.from}, {"to", step.to}, {"effects", effects_json(step.effects)}};
}

}  // namespace cleave::tune
