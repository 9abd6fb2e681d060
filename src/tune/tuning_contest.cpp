#include "tune/tuning_contest.h"

#include <algorithm>

namespace cleave::tune {

void TuningContest::enter(const Tuning& baseline, const Tuning& candidate) {
  tunings_ = {baseline, candidate};
  std::erase_if(rigs_, [&](const auto& rig) { return !rig->can_run(baseline) && !rig->can_run(candidate); });
}

Sample TuningContest::run(Side side, int workload) {
  const Tuning& tuning = tunings_[static_cast<size_t>(side)];
  auto rig = std::ranges::find_if(rigs_, [&](const auto& loaded) { return loaded->can_run(tuning); });
  if (rig == rigs_.end()) rig = rigs_.insert(rig, std::make_unique<Rig>(setup_, tuning, Rig::Digests::on));
  return (*rig)->run(workload, tuning);
}

void TuningContest::renew() {
  if (!same_at_load(tunings_[0], tunings_[1])) rigs_.clear();
  for (const std::unique_ptr<Rig>& rig : rigs_) rig->renew_devices();
}

}  // namespace cleave::tune
