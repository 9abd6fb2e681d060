#pragma once

#include <vector>

#include "base/numbers.h"
#include "base/thread_pool.h"
#include "checkpoint/checkpoint.h"

namespace cleave::quantize {

// A text that the original model goes on with, if need be, until it has `length` tokens.
struct Passage {
  std::vector<TokenId> tokens;
  int length = 0;
};

// Means over every position of the passages.
struct Comparison {
  int tokens = 0;
  double kl_divergence = 0;  // of the quantized model from the original, in nats, over the whole vocabulary
  double top1_agreement = 0;
};

// The two must have the same head. Only one of them is in memory at a time.
Comparison compare(const Checkpoint& original, const Checkpoint& quantized, std::vector<Passage> passages,
                   ThreadPool& pool);

}  // namespace cleave::quantize
