#pragma once

#include <cstdint>
#include <string>

namespace cleave {

// For people: "1.4 GiB".
std::string format_size(uint64_t bytes);

}  // namespace cleave
