#include "tune/gate.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/error.h"

namespace cleave::tune {
namespace {

constexpr double kLeastWin = 0.02;
constexpr double kTolerance = 0.01;   // a workload that slows by more has lost
constexpr double kWorstDoubt = 0.03;  // timing goes on while a loss this large is not ruled out
constexpr double kRout = 0.15;        // a loss this large in each of the first pairs needs no more of them

// The figures are looked at only when the pairs have doubled, since each look gives noise another chance.
constexpr int kFirstPairs = 3;
constexpr int kLeastPairs = 6;
constexpr int kMostPairs = 48;

bool wins(const Effect& effect) {
  return effect.pairs >= kLeastPairs && effect.low > 0 && effect.gain >= kLeastWin;
}
bool loses(const Effect& effect) { return effect.gain < -kTolerance; }

bool surely_loses(const Effect& effect) {
  return effect.high < -(effect.pairs < kLeastPairs ? kRout : kTolerance);
}

bool win_is_in_doubt(const Effect& effect) {
  if (effect.pairs < kLeastPairs) return !surely_loses(effect);
  return !wins(effect) && effect.gain >= kLeastWin / 2 && effect.high >= kLeastWin;
}

bool loss_is_in_doubt(const Effect& effect) {
  return !surely_loses(effect) && (loses(effect) || effect.low < -kWorstDoubt);
}

class DifferentBits : public Error {
 public:
  using Error::Error;
};

// The runs of one workload.
class Series {
 public:
  Series(Contest& contest, const StopRequest& stop, int index, const std::string& name)
      : contest_(contest), stop_(stop), index_(index), effect_{name} {}

  const Effect& effect() const { return effect_; }

  // Also warms both sides up.
  void check_bits() {
    time(Side::baseline);
    time(Side::candidate);
  }

  void measure() {
    ratios_.clear();
    extend_to(kFirstPairs);
    settle(win_is_in_doubt);
  }

  void settle(bool (*in_doubt)(const Effect&)) {
    while (effect_.pairs < kMostPairs && in_doubt(effect_)) extend_to(2 * effect_.pairs);
  }

 private:
  void extend_to(int pairs) {
    while (std::ssize(ratios_) < pairs) {
      // Each goes first in turn, so that neither drift nor what one leaves in the caches favours a side.
      const bool baseline_leads = ratios_.size() % 2 == 0;
      const Seconds first = time(baseline_leads ? Side::baseline : Side::candidate);
      const Seconds second = time(baseline_leads ? Side::candidate : Side::baseline);
      ratios_.push_back(baseline_leads ? first / second : second / first);
    }
    effect_ = estimate_effect(effect_.workload, ratios_);
  }

  Seconds time(Side side) {
    if (stop_()) throw Stopped();
    const Sample sample = contest_.run(side, index_);
    if (!digest_) digest_ = sample.digest;
    if (sample.digest == *digest_) return sample.seconds;
    if (side == Side::baseline)
      fail("the baseline gives other bits from one run of {} to the next", effect_.workload);
    throw DifferentBits(fmt::format("other bits than the baseline's on {}", effect_.workload));
  }

  Contest& contest_;
  const StopRequest& stop_;
  int index_;
  std::optional<uint64_t> digest_;
  std::vector<double> ratios_;
  Effect effect_;
};

Outcome lost(const Series& series) { return {Verdict::loss, "slower on " + describe(series.effect())}; }

std::vector<Series*> winners_of(std::vector<Series>& all) {
  std::vector<Series*> winners;
  for (Series& series : all) {
    if (wins(series.effect())) winners.push_back(&series);
  }
  return winners;
}

Outcome won(const std::vector<Series*>& winners) {
  std::vector<std::string> gains;
  gains.reserve(winners.size());
  for (const Series* series : winners) gains.push_back(describe(series->effect()));
  return {Verdict::accepted, fmt::format("faster on {}", fmt::join(gains, ", "))};
}

// The first workload to lose once it has been timed for long enough to tell.
const Series* find_loss(std::vector<Series>& all) {
  for (Series& series : all) {
    series.settle(loss_is_in_doubt);
    if (loses(series.effect())) return &series;
  }
  return nullptr;
}

Outcome decide(Contest& contest, std::vector<Series>& all, Purpose purpose) {
  for (Series& series : all) series.check_bits();
  for (Series& series : all) {
    series.measure();
    if (purpose == Purpose::decide && surely_loses(series.effect())) break;
  }
  if (const auto loser = std::ranges::find_if(all, surely_loses, &Series::effect); loser != all.end())
    return lost(*loser);
  const std::vector<Series*> winners = winners_of(all);
  if (winners.empty()) return {Verdict::no_win, "no clear win"};
  if (purpose == Purpose::survey) return won(winners);
  if (const Series* loser = find_loss(all)) return lost(*loser);

  contest.renew();
  for (Series* series : winners) {
    series->check_bits();
    series->measure();
  }
  if (const Series* loser = find_loss(all)) return lost(*loser);
  std::vector<Series*> confirmed = winners;
  std::erase_if(confirmed, [](const Series* series) { return !wins(series->effect()); });
  return confirmed.empty() ? Outcome{Verdict::no_win, "a second measurement did not confirm the win"}
                           : won(confirmed);
}

}  // namespace

std::string_view verdict_name(Verdict verdict) {
  constexpr std::array kNames{"accepted", "different_bits", "loss", "no_win", "unfinished"};
  return kNames.at(static_cast<size_t>(verdict));
}

Outcome judge(Contest& contest, const std::vector<std::string>& workloads, Purpose purpose,
              const StopRequest& stop) {
  std::vector<Series> all;
  all.reserve(workloads.size());
  for (const std::string& name : workloads)
    all.emplace_back(contest, stop, static_cast<int>(all.size()), name);
  Outcome outcome;
  try {
    outcome = decide(contest, all, purpose);
  } catch (const DifferentBits& difference) {
    outcome = {Verdict::different_bits, difference.what()};
  } catch (const Stopped&) {
    outcome = {Verdict::unfinished, "stopped before a verdict"};
  }
  for (const Series& series : all) {
    if (series.effect().pairs > 0) outcome.effects.push_back(series.effect());
  }
  return outcome;
}

}  // namespace cleave::tune
