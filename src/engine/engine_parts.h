#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "cluster/runner.h"
#include "engine/engine.h"
#include "text/detokenizer.h"

namespace cleave {

// A loaded model.
struct EngineParts {
  ModelInfo info;
  std::unique_ptr<Runner> runner;
  std::shared_ptr<const Tokenizer> tokenizer;
  std::unique_ptr<const ChatTemplate> chat_template;
  std::vector<TokenId> end_tokens;
  std::function<decltype(cleave::make_detokenizer)> make_detokenizer;
};

// Of the options, it reads the limits on sequences and tokens.
std::unique_ptr<Engine> start_engine(EngineParts parts, const EngineOptions& options,
                                     const std::string& served_name);

}  // namespace cleave
