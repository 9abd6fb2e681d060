#pragma once

#include <string>
#include <vector>

#include "plan/model_spec.h"
#include "quantize/compare.h"
#include "text/tokenizer.h"

namespace cleave {

// Up to `tokens` in all: the start of `file`, or, if it is empty, openings for the model to go on with.
std::vector<quantize::Passage> choose_passages(const std::string& file, int tokens,
                                               const Tokenizer& tokenizer, const ModelSpec& model);

}  // namespace cleave
