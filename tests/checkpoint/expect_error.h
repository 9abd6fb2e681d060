#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string_view>

#include "base/error.h"

namespace cleave {

// `action` must throw an Error whose message has each of `words`.
inline void expect_error(const std::function<void()>& action, std::initializer_list<std::string_view> words) {
  try {
    action();
    ADD_FAILURE() << "no error with " << *std::rbegin(words);
  } catch (const Error& error) {
    for (const std::string_view word : words) {
      EXPECT_NE(std::string_view(error.what()).find(word), std::string_view::npos)
          << error.what() << "\nlacks " << word;
    }
  }
}

}  // namespace cleave
