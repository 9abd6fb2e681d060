#pragma once

#include <string>
#include <string_view>

namespace cleave {

// UTF-8 from a model or a server, made safe to print: control characters other than newline and tab are
// spelled out, as \x1b, and carriage returns are dropped.
std::string terminal_text(std::string_view text);

}  // namespace cleave
