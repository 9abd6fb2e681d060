#pragma once

#include <cstdint>

#include "cluster/planner/step_time.h"

namespace cleave::planner {

// Requests of one size, each replaced by another when it ends, as `cleave bench` sends them.
struct Workload {
  int input_len = 256;
  int output_len = 64;
  bool decode_only = false;  // prompts are computed elsewhere
  int max_num_seqs = 256;
  int max_num_batched_tokens = 512;
};

struct Outcome {
  double tokens_per_second = 0;  // of output
  double first_token_seconds = 0;
  double token_seconds = 0;  // between a request's tokens, on average
  double attention_busy = 0;
  double experts_busy = 0;
};

// One server with `concurrency` requests in flight, and a cache of `cache_bytes` for each attention worker.
struct Trial {
  const ModelShape& model;
  const Deployment& deployment;
  const Workload& workload;
  uint64_t cache_bytes = 0;
  int concurrency = 1;
};

// Runs the busiest attention worker's requests through the server's own scheduler.
Outcome simulate(const Trial& trial);

// From one average step, to rank many deployments quickly. It leaves out the first token.
Outcome estimate(const Trial& trial);

// What one request takes of the cache at its longest.
uint64_t request_bytes(const ModelShape& model, const Workload& workload);

}  // namespace cleave::planner
