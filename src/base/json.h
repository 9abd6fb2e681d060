#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace cleave {

// Keys keep their order, because chat templates print them in it. Include <nlohmann/json.hpp> only in
// the source files that need it: it dominates compile time.
using Json = nlohmann::ordered_json;

inline constexpr int kMaxJsonDepth = 128;

// Throws Error with the place and cause, also past kMaxJsonDepth. Time is linear in the text, whatever
// the size of its objects; of two equal keys the last value wins, as in Python.
Json parse_json(std::string_view text);

}  // namespace cleave
