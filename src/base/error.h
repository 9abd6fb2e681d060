#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace cleave {

// A failure whose message is meant for the user: it names the file, field or setting, and the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The caller's request is at fault.
class InvalidRequest : public Error {
 public:
  InvalidRequest(std::string field, const std::string& message, std::string code = "")
      : Error(message), field_(std::move(field)), code_(std::move(code)) {}

  const std::string& field() const { return field_; }
  const std::string& code() const { return code_; }

 private:
  std::string field_;
  std::string code_;
};

// The request is fine, but there is no room for it now.
class Overloaded : public Error {
 public:
  using Error::Error;
};

// Something that the work needs is out of reach for now, so the same attempt may succeed later.
class Unavailable : public Error {
 public:
  using Error::Error;
};

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void refuse(const std::string& field, fmt::format_string<Args...> message, Args&&... args) {
  throw InvalidRequest(field, fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace cleave
