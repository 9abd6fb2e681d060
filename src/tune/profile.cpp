#include "tune/profile.h"

#include <algorithm>

namespace cleave::tune {
namespace {

constexpr size_t kMaxRuns = 1000;

}  // namespace

Profile take_profile(const Setup& setup, const Tuning& tuning, Seconds seconds_each) {
  Rig rig(setup, tuning, Rig::Digests::off);
  CeilingGauge gauge(setup.kernels, rig.pool());
  gauge.measure();
  Profile profile;
  for (int workload = 0; workload < std::ssize(setup.workloads); ++workload) {
    rig.run(workload, tuning);
    std::vector<Meter> runs;
    const Seconds end = steady_seconds() + seconds_each;
    do {
      rig.run(workload, tuning);
      runs.push_back(rig.meter());
    } while (steady_seconds() < end && runs.size() < kMaxRuns);
    const auto median = runs.begin() + (std::ssize(runs) - 1) / 2;
    std::ranges::nth_element(runs, median, {}, [](const Meter& run) { return run.total().seconds; });
    profile.workloads.push_back({setup.workloads[workload], static_cast<int>(runs.size()), *median});
    gauge.measure();
  }
  profile.ceilings = gauge.ceilings();
  return profile;
}

}  // namespace cleave::tune
