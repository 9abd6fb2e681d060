#include "http/openai/conversation.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "http/openai/other_fields.h"

namespace cleave::http {
namespace {

constexpr size_t kMaxMessages = 16384;
constexpr size_t kMaxTools = 1024;
constexpr size_t kMaxMembers = 256;
constexpr std::array<std::string_view, 6> kRoles{"system",    "developer", "user",
                                                 "assistant", "tool",      "function"};

std::string_view required_text(const Field& field) { return field.required().text().value_or(""); }

Json read_content(const Field& content) {
  if (content.is_text()) return *content.json();
  if (!content.is_array()) content.refuse("must be a string or an array of text parts");
  Json parts = Json::array();
  for (size_t i = 0; i < content.length(); ++i) {
    const Field part = content.at(i);
    const std::string_view type = required_text(part["type"]);
    if (type != "text" && type != "input_text" && type != "output_text" && type != "refusal") {
      part["type"].refuse("is '{}', but only text is supported", excerpt(type));
    }
    const Field text = part[type == "refusal" ? "refusal" : "text"];
    parts.push_back({{"type", "text"}, {"text", required_text(text)}});
  }
  return parts;
}

// OpenAI sends them as text, and templates expect an object.
Json read_arguments(const Field& arguments) {
  Json parsed = arguments ? *arguments.json() : Json();
  if (arguments.is_text()) {
    const std::string_view text = required_text(arguments);
    try {
      parsed = text.find_first_not_of(" \t\r\n") == std::string_view::npos ? Json() : parse_json(text);
    } catch (const Error& error) {
      arguments.refuse("must hold a JSON object: {}", error.what());
    }
  }
  if (parsed.is_null()) return Json::object();
  if (!parsed.is_object()) arguments.refuse("must hold a JSON object");
  return parsed;
}

Json read_tool_calls(const Field& calls) {
  Json read = Json::array();
  for (size_t i = 0; i < calls.length(kMaxTools); ++i) {
    const Field function = calls.at(i)["function"];
    required_text(function.required()["name"]);
    read.push_back(*calls.at(i).json());
    read.back()["function"]["arguments"] = read_arguments(function["arguments"]);
  }
  return read;
}

Json read_message(const Field& message) {
  const std::string_view role = required_text(message.required()["role"]);
  if (std::ranges::find(kRoles, role) == kRoles.end()) {
    message["role"].refuse("is '{}', not system, developer, user, assistant or tool", excerpt(role));
  }
  Json read{{"role", role}, {"content", nullptr}};
  if (role != "assistant") message["content"].required();
  // Clients send answers back with every unused field null, and templates test only for a field's presence.
  for (const auto& [key, value] : message.members(kMaxMembers)) {
    if (key == "content" && value) {
      read["content"] = read_content(value);
    } else if (value.is_empty()) {
      continue;
    } else if (key == "tool_calls") {
      read["tool_calls"] = read_tool_calls(value);
    } else if (key == "audio" || key == "images" || key == "function_call") {
      value.refuse("is not supported");
    } else {
      read[std::string(key)] = *value.json();
    }
  }
  return read;
}

Json read_messages(const Field& messages) {
  if (messages.required().length(kMaxMessages) == 0) messages.refuse("must not be empty");
  Json read = Json::array();
  for (size_t i = 0; i < messages.length(); ++i) read.push_back(read_message(messages.at(i)));
  return read;
}

Json read_tools(Body& body) {
  const Field tools = body["tools"];
  const Field choice = body["tool_choice"];
  const bool none = choice.equals(R"("none")");
  if (choice && !none && !choice.equals(R"("auto")"))
    choice.refuse("is supported only as \"auto\" or \"none\"");
  Json read = Json::array();
  for (size_t i = 0; i < tools.length(kMaxTools) && !none; ++i) {
    const Field tool = tools.at(i);
    const std::string_view type = tool.required()["type"].text().value_or("function");
    if (type == "custom") tool["type"].refuse("is 'custom', but only functions are supported");
    if (type != "function") {
      warn_once(fmt::format("Requests have the hosted tool '{}', which is left out", excerpt(type)));
      continue;
    }
    required_text(tool["function"].required()["name"]);
    if (const Field strict = tool["function"]["strict"]; strict.boolean() == true) {
      strict.refuse("is supported only as false");
    }
    read.push_back(*tool.json());
  }
  return read;
}

Json read_variables(Body& body) {
  Json variables = Json::object();
  for (const auto& [key, value] : body["chat_template_kwargs"].members(kMaxMembers)) {
    variables[std::string(key)] = value ? *value.json() : Json();
  }
  if (const auto effort = body["reasoning_effort"].text()) variables["reasoning_effort"] = *effort;
  if (const Field documents = body["documents"]; documents.length() > 0) {
    variables["documents"] = *documents.json();
  }
  return variables;
}

size_t text_bytes(const Json& value) {
  if (value.is_string()) return value.get_ref<const std::string&>().size();
  size_t bytes = 1;
  if (value.is_structured()) {
    for (const Json& item : value) bytes += text_bytes(item);
  }
  return bytes;
}

}  // namespace

std::vector<TokenId> encode_conversation(const Api& api, Body& body) {
  const Json messages = read_messages(body["messages"]);
  const Json tools = read_tools(body);
  const Json variables = read_variables(body);
  api.check_prompt_text("messages", text_bytes(messages) + text_bytes(tools) + text_bytes(variables));

  const bool continues = body["continue_final_message"].boolean().value_or(false);
  const bool opens_answer = body["add_generation_prompt"].boolean().value_or(!continues);

  const ChatTemplate* chat_template = api.engine.chat_template();
  if (chat_template == nullptr) {
    refuse("messages",
           "this model has no chat template: use /v1/completions, or serve it with --chat-template");
  }
  if (!tools.empty() && chat_template->source().find("tools") == std::string::npos) {
    warn_once("Requests have tools, but this model's chat template has no place for them");
  }
  return chat_template->encode({.messages = &messages,
                                .tools = tools.empty() ? nullptr : &tools,
                                .variables = variables.empty() ? nullptr : &variables,
                                .add_generation_prompt = opens_answer,
                                .continue_final_message = continues,
                                .parse_control_tokens = api.parse_control_tokens});
}

}  // namespace cleave::http
