#include "engine/stop_filter.h"

#include <gtest/gtest.h>

#include <random>

namespace cleave {
namespace {

std::string cut_naively(const std::string& text, const std::vector<std::string>& stops, bool include) {
  for (size_t end = 1; end <= text.size(); ++end) {
    size_t longest = 0;
    for (const std::string& stop : stops) {
      if (text.substr(0, end).ends_with(stop)) longest = std::max(longest, stop.size());
    }
    if (longest > 0) return text.substr(0, include ? end : end - longest);
  }
  return text;
}

TEST(StopFilter, AgreesWithANaiveSearchHoweverTheTextIsCut) {
  std::mt19937 random(1);
  const auto word = [&](size_t length) {
    std::string letters(length, 'a');
    for (char& letter : letters) letter = "aab"[random() % 3];
    return letters;
  };
  for (int round = 0; round < 2000; ++round) {
    const std::vector<std::string> stops{word(3 + random() % 6), word(3 + random() % 6)};
    const bool include = round % 2 == 0;
    StopFilter filter(stops, include);
    std::string text;
    std::string passed;
    for (int pieces = 0; pieces < 10; ++pieces) {
      const std::string piece = word(random() % 6);
      text += piece;
      passed += filter.push(piece, true);
    }
    ASSERT_EQ(passed + filter.flush(), cut_naively(text, stops, include)) << text;
  }
}

TEST(StopFilter, HoldsBackOnlyWhatMayStartAStopString) {
  StopFilter filter({"été!"}, false);
  EXPECT_EQ(filter.push("un ét", true), "un ");
  EXPECT_EQ(filter.push("é", true), "");
  EXPECT_EQ(filter.push("t", true), "ét");
  EXPECT_EQ(filter.push("é! et", true), "");
  EXPECT_EQ(filter.found(), "été!");
}

}  // namespace
}  // namespace cleave
