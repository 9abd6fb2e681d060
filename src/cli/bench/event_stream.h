#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace cleave::bench {

// Reads server-sent events from bytes that arrive in pieces of any size.
class EventStream {
 public:
  // The data of each event that these bytes complete. Throws on an event of more than 16 MiB.
  std::vector<std::string> feed(std::string_view bytes);

 private:
  std::string line_;
  std::string data_;
  bool after_return_ = false;
};

}  // namespace cleave::bench
