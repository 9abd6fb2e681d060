#pragma once

#include <vector>

#include "http/api.h"
#include "http/field.h"

namespace cleave::http {

// The prompt for `messages`, `tools` and the fields that steer the chat template.
std::vector<TokenId> encode_conversation(const Api& api, Body& body);

}  // namespace cleave::http
