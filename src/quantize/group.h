#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>
#include <utility>

#include "quantize/grid.h"

namespace cleave::quantize {

// value = scale * level + offset
struct Line {
  float scale = 0;
  float offset = 0;
};

// The least of the errors that it is shown; of equal ones, the first.
template <class Choice>
struct Best {
  Choice choice{};
  float error = std::numeric_limits<float>::infinity();

  void offer(const Choice& offered, float its_error) {
    if (its_error < error) *this = {offered, its_error};
  }
};

// Values that share a Line, and the search for the one with the least squared error. Their count is a
// multiple of kLanes.
template <class Grid>
class Group {
 public:
  Group(Grid grid, std::span<const float> values) : grid_(grid), values_(values) {}

  std::pair<float, float> range() const {
    Lanes least = at(0);
    Lanes most = least;
    for (size_t i = kLanes; i < values_.size(); i += kLanes) {
      least = smaller(least, at(i));
      most = larger(most, at(i));
    }
    return {std::min({least[0], least[1], least[2], least[3]}),
            std::max({most[0], most[1], most[2], most[3]})};
  }

  // The value of the largest magnitude.
  float extreme() const {
    const auto [least, most] = range();
    return -least > most ? least : most;
  }

  float error(Line line) const {
    Lanes squares{};
    round(line, [&](size_t, Lanes, Lanes miss) { squares += miss * miss; });
    return total(squares);
  }

  void write_codes(Line line, uint8_t* codes) const {
    round(line, [&, grid = grid_](size_t first, Lanes levels, Lanes) {
      for (int lane = 0; lane < kLanes; ++lane) codes[first + lane] = grid.code(levels[lane]);
    });
  }

  // Puts the extreme value at each of `positions` on the grid, and refits the scale to the levels.
  Line search_scale(std::span<const float> positions) const {
    const float value = extreme();
    Best<Line> best;
    for (const float position : positions) {
      const float scale = value / position;
      const Sums sums = sums_for({scale});
      const float change = sums.level_level > 0 ? sums.miss_level / sums.level_level : 0;
      best.offer({scale + change}, sums.miss_miss - change * sums.miss_level);
    }
    return best.choice;
  }

  // For levels from 0 up. Lets the range overhang each end of the grid by each of `overhangs`.
  Line search_line(std::span<const float> overhangs, float highest_offset) const {
    const auto [least, most] = range();
    const float start = std::min(least, highest_offset);
    Best<Line> best;
    for (const float below : overhangs) {
      for (const float above : overhangs) {
        const float scale = (most - start) / (grid_.high + below + above);
        refit({scale, start + below * scale}, highest_offset, best);
      }
    }
    refit(best.choice, highest_offset, best);
    return best.choice;
  }

 private:
  struct Sums {
    float miss_miss, miss_level, level_level, miss, level;
  };

  static float total(Lanes x) { return (x[0] + x[1]) + (x[2] + x[3]); }

  Lanes at(size_t first) const {
    Lanes lanes;
    std::memcpy(&lanes, &values_[first], sizeof lanes);
    return lanes;
  }

  // Calls use(first, levels, misses) for each kLanes values.
  template <class Use>
  [[gnu::always_inline]] void round(Line line, const Use& use) const {
    const float inverse = std::isnormal(line.scale) ? 1 / line.scale : 0;
    const Grid grid = grid_;
    for (size_t i = 0; i < values_.size(); i += kLanes) {
      const Lanes x = at(i) - line.offset;
      const Lanes levels = grid.nearest(x * inverse);
      use(i, levels, x - levels * line.scale);
    }
  }

  [[gnu::always_inline]] Sums sums_for(Line line) const {
    Lanes miss_miss{}, miss_level{}, level_level{}, misses{}, levels{};
    round(line, [&](size_t, Lanes level, Lanes miss) {
      miss_miss += miss * miss;
      miss_level += miss * level;
      level_level += level * level;
      misses += miss;
      levels += level;
    });
    return {total(miss_miss), total(miss_level), total(level_level), total(misses), total(levels)};
  }

  // Keeps the levels that `line` gives, and offers the line through them by least squares.
  void refit(Line line, float highest_offset, Best<Line>& best) const {
    const Sums sums = sums_for(line);
    const auto count = static_cast<float>(values_.size());
    const float spread = count * sums.level_level - sums.level * sums.level;
    float tilt = spread > 0 ? (count * sums.miss_level - sums.level * sums.miss) / spread : 0;
    float lift = (sums.miss - tilt * sums.level) / count;
    if (line.offset + lift > highest_offset) {
      lift = highest_offset - line.offset;
      tilt = sums.level_level > 0 ? (sums.miss_level - lift * sums.level) / sums.level_level : 0;
    }
    best.offer({line.scale + tilt, line.offset + lift},
               sums.miss_miss + tilt * (tilt * sums.level_level + 2 * (lift * sums.level - sums.miss_level)) +
                   lift * (count * lift - 2 * sums.miss));
  }

  Grid grid_;
  std::span<const float> values_;
};

}  // namespace cleave::quantize
