#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "text/detokenizer.h"
#include "worker/worker.h"

namespace cleave {

// A loaded model.
struct EngineParts {
  ModelInfo info;
  std::unique_ptr<Worker> worker;
  std::shared_ptr<const Tokenizer> tokenizer;
  std::unique_ptr<const ChatTemplate> chat_template;
  std::vector<TokenId> end_tokens;
  std::function<decltype(cleave::make_detokenizer)> make_detokenizer;
};

// An engine with a thread of its own that drives one worker in this process. Of the options, it reads
// the limits on sequences and tokens.
std::unique_ptr<Engine> start_local_engine(EngineParts parts, const EngineOptions& options,
                                           const std::string& served_name);

}  // namespace cleave
