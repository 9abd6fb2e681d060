#include "text/template_habits.h"

#include <algorithm>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <string_view>

namespace cleave {
namespace {

constexpr std::string_view kTools =
    R"([{"type": "function", "function": {"name": "look", "description": "Looks.",
  "parameters": {"type": "object", "properties": {"at": {"type": "string", "description": "Where."}},
                 "required": ["at"]}}}])";
constexpr std::string_view kToolCall =
    R"({"role": "assistant", "content": "", "tool_calls": [{"id": "trial0001",
  "type": "function", "function": {"name": "look", "arguments": {"at": "trial-argument"}}}]})";

// The extra field shows in the prompt if the template prints the list itself.
constexpr std::string_view kParts = R"([{"type": "text", "text": "trial-text", "extra": "trial-leak"},
                                        {"type": "text", "text": "trial-more"}])";

Json message(const std::string& role, const Json& content) { return {{"role", role}, {"content", content}}; }

bool holds(const std::optional<std::string>& prompt, std::initializer_list<std::string_view> texts) {
  return prompt &&
         std::ranges::all_of(texts, [&](auto text) { return prompt->find(text) != std::string::npos; });
}

class Trials {
 public:
  explicit Trials(const TrialRenderer& render) : render_(render) {
    // Some templates for tool use fail without tools.
    if (!render_(Json::array({question()}), tools_)) tools_ = parse_json(kTools);
  }

  bool any_can_pass() const { return render_(Json::array({question()}), tools_).has_value(); }

  // A conversation in which a message of this role, with this content, has its usual place.
  std::optional<std::string> in_usual_place(const std::string& role, const Json& content) const {
    Json tried = message(role, content);
    if (role == "user") return render_(Json::array({tried}), tools_);
    if (role == "assistant") return render_(Json::array({question(), tried, question()}), tools_);
    if (role != "tool") return render_(Json::array({tried, question()}), tools_);
    tried["tool_call_id"] = "trial0001";
    tried["name"] = "look";
    return render_(Json::array({question(), parse_json(kToolCall), tried}), parse_json(kTools));
  }

  bool shows_call_with(const Json& content) const {
    Json call = parse_json(kToolCall);
    call["content"] = content;
    return holds(render_(Json::array({question(), call}), parse_json(kTools)), {"trial-argument"});
  }

  bool keeps_late(const std::string& role, bool after_first_system) const {
    Json earlier = Json::array({question(), message("assistant", "trial-answer")});
    if (after_first_system) earlier.insert(earlier.begin(), message("system", "trial-first"));
    const auto continued = [&](std::initializer_list<Json> later) {
      Json messages = earlier;
      for (const Json& added : later) messages.push_back(added);
      return render_(messages, tools_);
    };
    const auto without = continued({question()});
    const auto with = continued({message(role, "trial-text"), message(role, "trial-more"), question()});
    if (!holds(without, {"trial-answer"}) || !with) return false;
    const size_t prefix = without->find("trial-answer");
    return with->starts_with(without->substr(0, prefix)) &&
           holds(with->substr(prefix), {"trial-text", "trial-more"}) &&
           (!after_first_system || holds(with, {"trial-first"}));
  }

 private:
  static Json question() { return message("user", "trial-question"); }

  const TrialRenderer& render_;
  Json tools_;
};

}  // namespace

TemplateHabits learn_habits(const TrialRenderer& render) {
  const Trials trials(render);
  // A template that needs variables from the caller can only be taken to be an ordinary one.
  if (!trials.any_can_pass()) return {.first_system = true, .late_system = true};
  TemplateHabits habits;
  std::set<std::string> shown;
  for (const char* role : {"system", "developer", "user", "assistant", "tool"}) {
    const bool takes_string = holds(trials.in_usual_place(role, "trial-text"), {"trial-text"});
    const auto from_parts = trials.in_usual_place(role, parse_json(kParts));
    const bool takes_parts =
        holds(from_parts, {"trial-text", "trial-more"}) && !holds(from_parts, {"trial-leak"});
    if (takes_parts) habits.roles_taking_parts.insert(role);
    if (takes_parts && !takes_string) habits.roles_needing_parts.insert(role);
    if (takes_string || takes_parts) shown.insert(role);
  }
  habits.first_system = shown.contains("system");
  habits.first_developer = shown.contains("developer");
  habits.shows_tool_results = shown.contains("tool");
  habits.calls_need_null_content = !trials.shows_call_with("") && trials.shows_call_with(nullptr);
  const auto keeps_late = [&](const std::string& role) {
    return trials.keeps_late(role, false) && (!habits.first_system || trials.keeps_late(role, true));
  };
  habits.late_system = keeps_late("system");
  habits.late_developer = keeps_late("developer");
  return habits;
}

}  // namespace cleave
