#include "cli/terminal_text.h"

#include <fmt/core.h>

namespace cleave {

std::string terminal_text(std::string_view text) {
  std::string shown;
  unsigned char previous = 0;
  for (const unsigned char byte : text) {
    // U+0080 to U+009F are controls too: U+009B starts an escape sequence by itself.
    const bool upper_control = previous == 0xc2 && byte >= 0x80 && byte < 0xa0;
    previous = byte;
    if (byte == '\r') continue;
    if (upper_control) shown.pop_back();
    if (upper_control || byte == 0x7f || (byte < ' ' && byte != '\n' && byte != '\t')) {
      shown += fmt::format("\\x{:02x}", byte);
    } else {
      shown += static_cast<char>(byte);
    }
  }
  return shown;
}

}  // namespace cleave
