#include "cluster/placement/load.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "cluster/placement/memory.h"

namespace cleave::placement {
namespace {

// How far above its share a host may be. The gap between the two keeps a placement still.
struct Tolerance {
  double start;
  double stop;
};
constexpr Tolerance kInLayer{0.10, 0.03};
constexpr Tolerance kInAll{0.04, 0.015};
constexpr double kStartDeviations = 4;  // of sampling noise, on top of the tolerance

// An expert is hot from so many times its layer's mean calls, and bulky from this part of a host's work.
constexpr Tolerance kHot{1.75, 1.4};
constexpr Tolerance kBulky{1.0 / 12, 1.0 / 16};

// Copies above the floor may take this part of the model, and a few more for each host, without which a model
// of few experts could not be balanced at all.
constexpr double kReplicaShare = 0.1;
constexpr int kSpareCopiesInLayers = 2;
constexpr int kSpareCopies = 3;

// A change must do as much good as shifting this part of a host's work between hosts twice as far apart.
constexpr double kLeastShift = 0.005;

// Loading is the price of a move, and memory that of a replica too.
constexpr double kMovePrice = 1;
constexpr double kSwapPrice = 2;
constexpr double kReplicaPrice = 3;

constexpr int kMaxFailedTrials = 3;

// The work of one layer, or of all.
class Scope {
 public:
  Scope(const Holdings& holdings, std::optional<int> layer)
      : layer(layer),
        tolerance(layer ? kInLayer : kInAll),
        holdings_(holdings),
        tallies_(layer ? holdings.layers()[*layer].tallies : holdings.totals()) {
    for (int host = 0; host < holdings.hosts(); ++host) speed_ += holdings.host(host).speed;
    for (const Holdings::Layer& part : layers()) {
      work_ += part.work;
      for (const int expert : part.experts) {
        variance_ += holdings.work(expert) * static_cast<double>(holdings.bytes(expert));
      }
    }
  }

  std::span<const Holdings::Layer> layers() const {
    const std::span all(holdings_.layers());
    return layer ? all.subspan(*layer, 1) : all;
  }

  double work() const { return work_; }
  double share(int host) const { return work_ * holdings_.host(host).speed / speed_; }
  double level(int host) const { return tallies_[host].work / share(host); }

  double peak() const {
    double highest = 0;
    for (int host = 0; host < holdings_.hosts(); ++host) highest = std::max(highest, level(host));
    return highest;
  }

  // The standard deviation of a level, were calls to come at random.
  double noise(int host) const { return std::sqrt(variance_ / work_ / share(host)); }

  bool is_uneven() const {
    for (int host = 0; host < holdings_.hosts(); ++host) {
      // The square stands for the long tail of very small counts.
      const double chance = kStartDeviations * (noise(host) + noise(host) * noise(host));
      if (level(host) > 1 + tolerance.start + chance) return true;
    }
    return false;
  }

  // The work that would bring the two to one level.
  double gap(int rich, int poor) const {
    return (level(rich) - level(poor)) / (1 / share(rich) + 1 / share(poor));
  }

  // The hosts' squared distance from their shares, in units of the least gain.
  double unevenness() const {
    double sum = 0;
    for (int host = 0; host < holdings_.hosts(); ++host) {
      sum += share(host) * (level(host) - 1) * (level(host) - 1);
    }
    return sum / least_gain();
  }

  double gain(int rich, int poor, double shift) const {
    return shift * (2 * gap(rich, poor) - shift) * (1 / share(rich) + 1 / share(poor)) / least_gain();
  }

  const std::optional<int> layer;
  const Tolerance tolerance;

 private:
  double least_gain() const { return 2 * kLeastShift * kLeastShift * work_ / holdings_.hosts(); }

  const Holdings& holdings_;
  const std::vector<Holdings::Tally>& tallies_;
  double speed_ = 0;
  double work_ = 0;
  double variance_ = 0;
};

double mean_calls(const Holdings& holdings, int expert) {
  const Holdings::Layer& layer = holdings.layers()[holdings.layer_of(expert)];
  return layer.calls / static_cast<double>(layer.experts.size());
}

class Balancer {
 public:
  Balancer(Holdings& holdings, Transit& transit)
      : holdings_(holdings), transit_(transit), quotas_(holdings), all_(holdings, std::nullopt) {
    for (const Holdings::Layer& layer : holdings.layers()) {
      model_bytes_ += static_cast<double>(layer.bytes);
      surplus_bytes_ += static_cast<double>(layer.surplus_bytes);
    }
  }

  bool even_out_layers() {
    bool changed = false;
    for (int layer = 0; layer < std::ssize(holdings_.layers()); ++layer) {
      const Holdings::Layer& part = holdings_.layers()[layer];
      if (part.experts.size() > 1 && part.work > 0 && even_out({holdings_, layer})) changed = true;
    }
    return changed;
  }

  void even_out_total() { even_out(all_); }

 private:
  // `given` goes from the rich host to the poor one, or is copied there; `taken` goes the other way.
  struct Change {
    int rich = 0;
    int poor = 0;
    int given = 0;
    std::optional<int> taken;
    bool replicates = false;

    double price() const { return replicates ? kReplicaPrice : taken ? kSwapPrice : kMovePrice; }
  };

  struct Offer {
    double work;
    int expert;

    auto operator<=>(const Offer&) const = default;
  };

  bool even_out(const Scope& scope) {
    if (!scope.is_uneven()) return false;
    bool changed = false;
    std::vector<bool> stuck(holdings_.hosts());
    std::vector<int> order(holdings_.hosts());
    std::iota(order.begin(), order.end(), 0);
    for (;;) {
      std::ranges::sort(order, {}, [&](int host) { return std::pair(scope.level(host), host); });
      const auto rich = std::find_if(order.rbegin(), order.rend(), [&](int host) {
        return !stuck[host] && scope.level(host) > 1 + scope.tolerance.stop + scope.noise(host);
      });
      if (rich == order.rend()) return changed;
      stuck[*rich] = !relieve(scope, *rich, {order.begin(), rich.base() - 1});
      changed = changed || !stuck[*rich];
    }
  }

  bool relieve(const Scope& scope, int rich, std::span<const int> poorest_first) {
    int failures = 0;
    const auto attempt = [&](int poor, std::span<const Holdings::Layer> layers) {
      const std::optional<Change> change = best_change(scope, rich, poor, layers);
      if (change && keep_if_better(scope, *change)) return true;
      failures += change ? 1 : 0;
      return false;
    };
    for (const int poor : poorest_first) {
      if (failures >= kMaxFailedTrials * (scope.layer ? 1 : holdings_.hosts())) break;
      if (scope.gain(rich, poor, scope.gap(rich, poor)) <= kMovePrice) continue;
      // What also evens out a layer is tried first.
      const auto widest = std::ranges::max_element(scope.layers(), {}, [&](const Holdings::Layer& layer) {
        return layer.tallies[rich].work / all_.share(rich) - layer.tallies[poor].work / all_.share(poor);
      });
      if ((!scope.layer && attempt(poor, {widest, 1})) || attempt(poor, scope.layers())) return true;
    }
    return false;
  }

  std::vector<Offer> offers(std::span<const Holdings::Layer> layers, int from, int to) const {
    std::vector<Offer> found;
    for (const Holdings::Layer& layer : layers) {
      for (const int expert : layer.held[from]) {
        if (holdings_.find(expert, to) == nullptr)
          found.push_back({holdings_.find(expert, from)->work, expert});
      }
    }
    return found;
  }

  // The change that does the most good for its price, were replicated experts to keep their present division.
  std::optional<Change> best_change(const Scope& scope, int rich, int poor,
                                    std::span<const Holdings::Layer> layers) const {
    const double wanted = scope.gap(rich, poor);
    std::vector<Offer> returns = offers(layers, poor, rich);
    std::erase_if(returns, [&](const Offer& offer) { return !transit_.may_leave(offer.expert, poor); });
    std::ranges::sort(returns);

    std::optional<Change> best;
    double best_value = 1;
    const auto consider = [&](const Change& change, double shift) {
      const double value = scope.gain(rich, poor, shift) / change.price();
      if (value <= best_value || !is_allowed(scope, change)) return;
      best = change;
      best_value = value;
    };
    for (const auto [work, expert] : offers(layers, rich, poor)) {
      consider({rich, poor, expert, std::nullopt, true}, std::min(work, wanted));
      if (!transit_.may_leave(expert, rich)) continue;
      consider({rich, poor, expert}, work);
      const auto above = std::ranges::lower_bound(returns, work - wanted, {}, &Offer::work);
      if (above != returns.end()) consider({rich, poor, expert, above->expert}, work - above->work);
      if (above != returns.begin()) consider({rich, poor, expert, above[-1].expert}, work - above[-1].work);
    }
    return best;
  }

  bool is_allowed(const Scope& scope, const Change& change) const {
    const bool has_room = change.taken
                              ? transit_.may_swap(change.given, change.rich, *change.taken, change.poor)
                              : transit_.has_room(change.given, change.poor);
    return has_room && (change.replicates ? may_replicate(scope, change.given) : keeps_quotas(change));
  }

  bool keeps_quotas(const Change& change) const {
    const double shift = bytes(change.given) - (change.taken ? bytes(*change.taken) : 0);
    return quotas_.allow(holdings_, change.rich, -shift) && quotas_.allow(holdings_, change.poor, shift);
  }

  bool may_replicate(const Scope& scope, int expert) const {
    if (holdings_.copies(expert) < holdings_.floor()) return false;
    if (surplus_bytes_ + bytes(expert) > replica_budget(kSpareCopies)) return false;
    const bool is_hot = holdings_.calls(expert) >= kHot.start * mean_calls(holdings_, expert);
    if (!scope.layer)
      return is_hot || holdings_.work(expert) >= kBulky.start * all_.work() / holdings_.hosts();
    const Holdings::Layer& layer = holdings_.layers()[*scope.layer];
    return is_hot &&
           static_cast<double>(layer.surplus_bytes) + bytes(expert) <=
               replica_budget(kSpareCopiesInLayers) * static_cast<double>(layer.bytes) / model_bytes_;
  }

  double replica_budget(int spare_copies) const {
    return model_bytes_ * (kReplicaShare + spare_copies * (holdings_.hosts() - 1.0) / holdings_.experts());
  }

  double bytes(int expert) const { return static_cast<double>(holdings_.bytes(expert)); }

  void carry_out(const Change& change, bool undo) {
    const auto [from, to] = undo ? std::pair(change.poor, change.rich) : std::pair(change.rich, change.poor);
    if (!change.replicates) {
      holdings_.move(change.given, from, to);
    } else if (undo) {
      holdings_.remove(change.given, from);
    } else {
      holdings_.add(change.given, to);
    }
    if (change.taken) {
      holdings_.move(*change.taken, to, from);
      holdings_.spread(holdings_.layer_of(*change.taken));
    }
    holdings_.spread(holdings_.layer_of(change.given));
  }

  bool keep_if_better(const Scope& scope, const Change& change) {
    const double before = scope.unevenness();
    const auto strays = [&] {
      return std::max(
          {1.0, quotas_.deviation(holdings_, change.rich), quotas_.deviation(holdings_, change.poor)});
    };
    const double strayed = strays();
    carry_out(change, false);
    if (before - scope.unevenness() < change.price() || strays() > strayed) {
      carry_out(change, true);
      return false;
    }
    if (change.replicates) {
      transit_.added(change.given, change.poor);
      surplus_bytes_ += bytes(change.given);
    } else if (change.taken) {
      transit_.swapped(change.given, change.rich, *change.taken, change.poor);
    } else {
      transit_.moved(change.given, change.rich, change.poor);
    }
    return true;
  }

  Holdings& holdings_;
  Transit& transit_;
  const Quotas quotas_;
  const Scope all_;
  double model_bytes_ = 0;
  double surplus_bytes_ = 0;
};

bool has_cooled(const Holdings& holdings, const Scope& all, int expert) {
  const double most_calls = holdings.calls(expert) + 2 * std::sqrt(holdings.calls(expert) + 1);
  return all.work() == 0 || (most_calls < kHot.stop * mean_calls(holdings, expert) &&
                             holdings.work(expert) < kBulky.stop * all.work() / holdings.hosts());
}

// Removes the copy unless the layer or the total would miss it.
bool remove_if_useless(Holdings& holdings, const Scope& all, const Scope& layer, int expert, int host) {
  if (layer.work() == 0 || layer.noise(host) > kLeastShift * 2) return false;
  const double layer_before = layer.unevenness();
  const double all_before = all.unevenness();
  holdings.remove(expert, host);
  holdings.spread(*layer.layer);
  const double loss = std::max(layer.unevenness() - layer_before, all.unevenness() - all_before);
  if (loss < kMovePrice / 4 && !layer.is_uneven() && !all.is_uneven()) return true;
  holdings.add(expert, host);
  holdings.spread(*layer.layer);
  return false;
}

// Each layer takes as long as its busiest host. The unit is a mean layer, perfectly spread.
double time_of_layers(const Holdings& holdings) {
  double time = 0;
  double work = 0;
  for (int index = 0; index < std::ssize(holdings.layers()); ++index) {
    const Scope layer(holdings, index);
    if (layer.work() > 0) time += layer.peak() * layer.work();
    work += layer.work();
  }
  return time / work * static_cast<double>(holdings.layers().size());
}

}  // namespace

void drop_idle_replicas(Holdings& holdings, Transit& transit) {
  const Scope all(holdings, std::nullopt);
  const Quotas quotas(holdings);
  std::vector<int> fullest_first(holdings.hosts());
  std::iota(fullest_first.begin(), fullest_first.end(), 0);
  for (int index = 0; index < std::ssize(holdings.layers()); ++index) {
    if (holdings.layers()[index].surplus_bytes == 0) continue;
    const Scope layer(holdings, index);
    std::ranges::stable_sort(fullest_first, std::greater(), [&](int host) {
      return quotas.fill(host, static_cast<double>(holdings.totals()[host].bytes));
    });
    for (const int host : fullest_first) {
      for (const int expert : std::vector(holdings.layers()[index].held[host])) {
        if (holdings.copies(expert) <= holdings.floor()) continue;
        if (has_cooled(holdings, all, expert)) {
          holdings.remove(expert, host);
        } else if (!quotas.allow(holdings, host, -static_cast<double>(holdings.bytes(expert))) ||
                   !remove_if_useless(holdings, all, layer, expert, host)) {
          continue;
        }
        transit.dropped(expert, host);
      }
    }
  }
}

void balance_load(Holdings& holdings, Transit transit) {
  holdings.spread_all();
  const Scope before(holdings, std::nullopt);
  if (before.work() == 0) return;

  // Where experts are too few to even out both, the layers and the total would undo each other's changes for
  // ever. So the layers are tried on a copy, which is kept if it gains and leaves the total no worse.
  Holdings trial = holdings;
  Transit trial_transit = transit;
  Balancer balancer(trial, trial_transit);
  if (balancer.even_out_layers()) {
    balancer.even_out_total();
    const Scope after(trial, std::nullopt);
    if (time_of_layers(trial) < time_of_layers(holdings) - kInLayer.stop &&
        (!after.is_uneven() || after.unevenness() <= before.unevenness())) {
      holdings = std::move(trial);
      return;
    }
  }
  Balancer(holdings, transit).even_out_total();
}

}  // namespace cleave::placement
