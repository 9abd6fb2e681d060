#include "cli/download_bar.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/format_size.h"
#include "base/log.h"

namespace cleave {
namespace {

using namespace std::chrono_literals;

constexpr size_t kBarColumns = 16;
constexpr size_t kNameColumns = 22;  // the line must fit 80 columns, or redrawing it scrolls

// The name comes from a repository, so it may not drive the terminal.
std::string short_name(std::string name) {
  std::ranges::replace_if(
      name, [](unsigned char byte) { return byte < 0x20 || byte >= 0x7f; }, '?');
  return name.size() <= kNameColumns ? name : "..." + name.substr(name.size() - kNameColumns + 3);
}

}  // namespace

void DownloadBar::operator()(const DownloadProgress& progress) {
  const Clock::time_point now = Clock::now();
  if (progress.file != file_ || progress.done_bytes < resumed_bytes_) {
    file_ = progress.file;
    resumed_bytes_ = progress.done_bytes;
    complete_ = false;
    started_ = next_report_ = now;
  }
  if (complete_ || progress.total_bytes == 0) return;
  complete_ = progress.done_bytes >= progress.total_bytes;
  if (!complete_ && now < next_report_) return;

  const bool terminal = isatty(STDERR_FILENO) != 0;
  next_report_ = now + (terminal ? 100ms : 5000ms);
  const uint64_t percent = complete_ ? 100 : progress.done_bytes * 100 / progress.total_bytes;
  const double seconds = std::max(std::chrono::duration<double>(now - started_).count(), 0.001);
  const auto rate =
      static_cast<uint64_t>(static_cast<double>(progress.done_bytes - resumed_bytes_) / seconds);
  const std::string state =
      fmt::format("{:3}% of {}, {}/s", percent, format_size(progress.total_bytes), format_size(rate));
  if (!terminal) {
    log::info("Downloading {}: {}", file_, state);
    return;
  }
  fmt::print(stderr, "\r{:<{}} [{:<{}}] {}\x1b[K{}", short_name(file_), kNameColumns,
             std::string(percent * kBarColumns / 100, '='), kBarColumns, state, complete_ ? "\n" : "");
}

}  // namespace cleave
