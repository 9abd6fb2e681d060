#pragma once

#include <span>
#include <string>

namespace cleave::tune {

// How much faster a candidate runs one workload: 0.05 is 5% more tokens a second.
struct Effect {
  std::string workload;
  int pairs = 0;
  double gain = 0;
  double low = 0;  // each bound is wrong about once in a hundred times, or once in 64 with six pairs
  double high = 0;
};

// From the ratios of the baseline's time to the candidate's, in pairs of neighbouring runs. It goes by their
// ranks, so a run that was interrupted counts for no more than any other slow one.
Effect estimate_effect(std::string workload, std::span<const double> ratios);

// "decode +3.1% (+2.0% to +4.2%)"
std::string describe(const Effect& effect);

}  // namespace cleave::tune
