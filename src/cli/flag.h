#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace cleave {

// One flag of a command, as plain data: only main.cpp includes CLI11, which is slow to compile.
// `--some-flag` can also be set by the variable CLEAVE_SOME_FLAG.
struct Flag {
  std::string name;  // "--port"; without dashes, as "MODEL", a required positional argument
  std::string help;
  std::string value_name;                             // in the help text; empty for a switch
  std::function<void(const std::string& value)> set;  // throws Error with the cause
  std::string default_text;
  bool repeatable = false;  // `set` is called for each value; the variable holds them comma-separated
};

// Each of these stores into `target`, whose value beforehand is the default.
Flag switch_flag(std::string name, std::string help, bool& target);
Flag text_flag(std::string name, std::string help, std::string& target);
Flag list_flag(std::string name, std::string help, std::vector<std::string>& target);
Flag choice_flag(std::string name, std::string help, std::string& target, std::vector<std::string> choices);
Flag integer_flag(std::string name, std::string help, int& target, int min,
                  int max = std::numeric_limits<int>::max());
Flag integer_flag(std::string name, std::string help, std::optional<int>& target, int min,
                  int max = std::numeric_limits<int>::max());
Flag number_flag(std::string name, std::string help, std::optional<double>& target, double min, double max);

// Bytes, with an optional unit in either case: K, M, G, T and KiB... are binary, KB... decimal.
Flag size_flag(std::string name, std::string help, std::optional<uint64_t>& target);

}  // namespace cleave
