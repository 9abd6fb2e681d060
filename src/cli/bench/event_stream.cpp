#include "cli/bench/event_stream.h"

#include <utility>

#include "base/error.h"

namespace cleave::bench {
namespace {

constexpr size_t kMaxEventBytes = 16 << 20;
constexpr std::string_view kDataField = "data:";

}  // namespace

std::vector<std::string> EventStream::feed(std::string_view bytes) {
  std::vector<std::string> events;
  for (const char byte : bytes) {
    if (std::exchange(after_return_, byte == '\r') && byte == '\n') continue;
    if (byte != '\r' && byte != '\n') {
      line_ += byte;
      continue;
    }
    if (line_.starts_with(kDataField)) {
      if (!data_.empty()) data_ += '\n';
      data_.append(line_, kDataField.size() + (line_[kDataField.size()] == ' ' ? 1 : 0));
    } else if (line_.empty() && !data_.empty()) {
      events.push_back(std::exchange(data_, ""));
    }
    line_.clear();
  }
  if (line_.size() + data_.size() > kMaxEventBytes) {
    fail("an event is larger than the limit of {} MiB", kMaxEventBytes >> 20);
  }
  return events;
}

}  // namespace cleave::bench
