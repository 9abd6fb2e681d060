#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>

#include "base/json.h"

namespace cleave {

// Which messages a template renders properly. Templates do not say, and many drop what they do not expect
// without an error, so this is learned by trial.
struct TemplateHabits {
  bool first_system = false;
  bool first_developer = false;
  bool late_system = false;  // kept, in its place, and with the prompt before it unchanged
  bool late_developer = false;
  bool shows_tool_results = false;
  bool calls_need_null_content = false;      // or else the tool calls are left out
  std::set<std::string> roles_taking_parts;  // content as a list of text parts
  std::set<std::string> roles_needing_parts;
};

// The prompt for these messages and tools, or nothing if the template fails.
using TrialRenderer = std::function<std::optional<std::string>(const Json& messages, const Json& tools)>;

TemplateHabits learn_habits(const TrialRenderer& render);

}  // namespace cleave
