// Answers one JSON command a line with one JSON value a line: see tests/e2e/text_probe.py.

#include <iostream>
#include <nlohmann/json.hpp>

#include "base/byte_source.h"
#include "text/chat_template.h"
#include "text/text_checkpoint.h"

namespace cleave {
namespace {

std::unique_ptr<Checkpoint> open_text(const std::filesystem::path& path) {
  if (!is_directory(path)) return open_checkpoint(path);
  Files files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(path)) {
    if (entry.path().extension() == ".json" || entry.path().extension() == ".jinja") {
      files[entry.path().lexically_relative(path)] = open_file(entry.path())->read_all();
    }
  }
  return std::make_unique<TextCheckpoint>(std::move(files));
}

class Probe {
 public:
  Json answer(const Json& command) {
    const std::string name = command.at("command");
    if (name == "load") return load(command.at("path"));
    if (name == "encode")
      return tokenizer_->encode(command.at("text").get<std::string>(), command.at("special"));
    if (name == "decode")
      return tokenizer_->decode(command.at("ids").get<std::vector<TokenId>>(), command.at("skip"));
    if (name == "template") {
      template_ = load_chat_template(*checkpoint_, tokenizer_, command.at("source").get<std::string>());
      return nullptr;
    }
    return template_->encode({.messages = &command.at("messages"),
                              .tools = &command.at("tools"),
                              .variables = &command.at("variables"),
                              .add_generation_prompt = command.at("add_generation_prompt"),
                              .continue_final_message = command.at("continue_final_message"),
                              .parse_control_tokens = command.at("parse_control_tokens")});
  }

 private:
  Json load(const std::string& path) {
    checkpoint_ = open_text(path);
    tokenizer_ = load_tokenizer(*checkpoint_);
    template_ = load_chat_template(*checkpoint_, tokenizer_, std::nullopt);
    return {{"size", tokenizer_->size()}, {"end_tokens", tokenizer_->end_tokens()}};
  }

  std::unique_ptr<Checkpoint> checkpoint_;
  std::shared_ptr<const Tokenizer> tokenizer_;
  std::unique_ptr<const ChatTemplate> template_;
};

}  // namespace
}  // namespace cleave

int main() {
  cleave::Probe probe;
  for (std::string line; std::getline(std::cin, line);) {
    cleave::Json reply;
    try {
      reply["value"] = probe.answer(cleave::parse_json(line));
    } catch (const cleave::Error& error) {
      reply = {{"error", error.what()}};
    }
    std::cout << reply.dump() << '\n' << std::flush;
  }
}
