#include "worker/draw.h"

#include <algorithm>
#include <cmath>

namespace cleave {
namespace {

constexpr int kBlockTokens = LogitRow::kBlockTokens;
constexpr float kGreedyBelow = 1e-5F;

// Output number `index` of SplitMix64 started at `state`.
uint64_t split_mix(uint64_t state, uint64_t index) {
  uint64_t bits = state + (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// Strictly between 0 and 1, from the high bits.
double uniform(uint64_t bits) { return (static_cast<double>(bits >> 12) + 0.5) * 0x1p-52; }

double exponential(uint64_t bits) { return -std::log1p(-uniform(bits)); }

float just_above(float value) { return std::nextafter(value, std::numeric_limits<float>::infinity()); }

// The Gumbel-max trick, as a race: each token takes an exponentially distributed time, divided by its
// weight, and the first to finish wins. The least of a block's n times is itself exponential with mean
// 1/n, falls on any token alike, and the others exceed it by fresh exponential times. Drawing them in that
// order lets one number rule out a whole block, and each time still depends only on the seed, the position
// and the token.
class Race {
 public:
  Race(const LogitRow& row, float scale, uint64_t seed, int position)
      : row_(row), scale_(scale), key_(split_mix(split_mix(seed, 0), position)) {}

  // Among the tokens whose logit is at least `floor`.
  TokenId winner(float floor) const {
    // The favourite's block goes first, to set a time that few others can beat.
    const int favourite = row_.likeliest() / kBlockTokens;
    Leader leader;
    run_block(favourite, floor, leader);
    for (int index = 0; index < row_.blocks(); ++index) {
      if (index != favourite && row_.block_max(index) >= floor) run_block(index, floor, leader);
    }
    return leader.token;
  }

 private:
  struct Leader {
    TokenId token = 0;
    double time = std::numeric_limits<double>::infinity();
  };

  double weight(float logit) const { return std::exp((static_cast<double>(logit) - row_.max()) * scale_); }

  void run_block(int index, float floor, Leader& leader) const {
    const uint64_t bits = split_mix(key_, index);
    // An exponential time is never below the uniform number that it is made from.
    if (uniform(bits) / kBlockTokens >= leader.time * weight(row_.block_max(index))) return;

    const double least = exponential(bits) / kBlockTokens;
    const auto luckiest = static_cast<int>(bits % kBlockTokens);
    const float* logits = row_.block(index);
    for (int i = 0; i < kBlockTokens; ++i) {
      if (logits[i] < floor) continue;
      const double time = (least + (i == luckiest ? 0 : exponential(split_mix(bits, i)))) / weight(logits[i]);
      if (time < leader.time) leader = {index * kBlockTokens + i, time};
    }
  }

  const LogitRow& row_;
  double scale_;
  uint64_t key_;
};

}  // namespace

TokenId draw(const LogitRow& row, const Sampling& sampling, int position) {
  if (sampling.temperature < kGreedyBelow) return row.likeliest();

  // Every filter keeps the logits from some floor upwards.
  float floor = just_above(LogitRow::kMasked);
  if (sampling.min_p > 0)
    floor = std::max(floor, row.max() + sampling.temperature * std::log(sampling.min_p));
  if (sampling.top_k > 0) floor = std::max(floor, row[row.likeliest(sampling.top_k).back()]);

  const float scale = 1 / sampling.temperature;
  const Race race(row, scale, sampling.seed, position);
  TokenId token = race.winner(floor);
  if (sampling.top_p >= 1 || row[token] == row.max()) return token;

  // Top-p needs no sort. A winner inside the nucleus also wins among the nucleus alone; one outside it
  // rules out every token that is no likelier, which on average halves the mass that is left.
  const double nucleus = sampling.top_p * row.mass(floor, scale);
  while (row[token] < row.max() && row.mass(just_above(row[token]), scale) >= nucleus) {
    token = race.winner(just_above(row[token]));
  }
  return token;
}

}  // namespace cleave
