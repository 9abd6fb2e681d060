#include "cli/tune/time_limit.h"

#include <atomic>
#include <csignal>

namespace cleave::tune {
namespace {

constexpr double kDefaultMinutes = 10;

std::atomic<int> caught_signal{0};

}  // namespace

Flag TimeLimit::flag() {
  return number_flag("--minutes", "Most time to take; by default 10", minutes_, 0, 1e5);
}

StopRequest TimeLimit::start() const {
  struct sigaction action {};
  action.sa_handler = [](int number) { caught_signal = number; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int number : {SIGINT, SIGTERM}) sigaction(number, &action, nullptr);
  return [end = steady_seconds() + 60 * minutes_.value_or(kDefaultMinutes)] {
    return caught_signal != 0 || steady_seconds() >= end;
  };
}

std::optional<int> TimeLimit::signal_status() {
  if (caught_signal == 0) return std::nullopt;
  return 128 + caught_signal;
}

}  // namespace cleave::tune
