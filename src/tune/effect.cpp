#include "tune/effect.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

namespace cleave::tune {

// Hodges and Lehmann's estimate is the median of the means of every two values, and the interval of
// Wilcoxon's signed-rank test lies between two of those means.
Effect estimate_effect(std::string workload, std::span<const double> ratios) {
  constexpr double kOneInAHundred = 2.326;  // standard deviations
  std::vector<double> means;
  for (size_t i = 0; i < ratios.size(); ++i) {
    for (size_t j = 0; j <= i; ++j) means.push_back(std::sqrt(ratios[i] * ratios[j]));
  }
  std::ranges::sort(means);
  const auto count = static_cast<double>(ratios.size());
  const double spread = std::sqrt(count * (count + 1) * (2 * count + 1) / 24);
  const auto outside = static_cast<size_t>(std::max(0.0, count * (count + 1) / 4 - kOneInAHundred * spread));
  const double median = std::sqrt(means[(means.size() - 1) / 2] * means[means.size() / 2]);
  return {std::move(workload), static_cast<int>(ratios.size()), median - 1, means[outside] - 1,
          means[means.size() - 1 - outside] - 1};
}

std::string describe(const Effect& effect) {
  return fmt::format("{} {:+.1f}% ({:+.1f}% to {:+.1f}%)", effect.workload, 100 * effect.gain,
                     100 * effect.low, 100 * effect.high);
}

}  // namespace cleave::tune
