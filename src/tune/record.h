#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "device/tuning.h"
#include "tune/conditions.h"
#include "tune/effect.h"

// What `cleave tune` has found, and the file that holds it.
namespace cleave::tune {

// The change of one knob.
struct Step {
  std::string knob;
  int from = 0;
  int to = 0;
  std::vector<Effect> effects;
};

struct Record {
  Conditions conditions;
  std::vector<Step> steps;                // the accepted ones, in order
  std::map<std::string, int> rejections;  // how often each "knob=value" has failed the gate

  // The defaults, then the steps.
  Tuning tuning() const;
};

// Throws for an unknown knob, and for a value that is not among its choices.
void set_knob(Tuning& tuning, const std::string& name, int64_t value);

// The file may be sound, but does not hold here.
class OtherConditions : public Error {
 public:
  using Error::Error;
};

// Throws OtherConditions, or Error if the file is missing, damaged or of a newer format.
Record read_record(const std::filesystem::path& path, const Conditions& here);

// Whenever it ends, the file is either the old one or the new one. Makes its folder if need be.
void write_record(const std::filesystem::path& path, const Record& record);

// As the file and the reports spell them.
Json conditions_json(const Conditions& conditions);
Json effects_json(const std::vector<Effect>& effects);
Json step_json(const Step& step);

}  // namespace cleave::tune
