#pragma once

#include "checkpoint/checkpoint.h"
#include "text/tokenizer_files.h"

namespace cleave {

// Rebuilds from a GGUF file's metadata the tokenizer.json that it was converted from.
TokenizerFiles read_gguf_tokenizer(const Checkpoint& checkpoint);

TemplateFiles read_gguf_templates(const Checkpoint& checkpoint);

}  // namespace cleave
