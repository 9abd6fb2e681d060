#pragma once

#include <optional>
#include <string>

#include "base/json.h"

namespace cleave::planner {

inline constexpr int kMaxMachines = 1024;
inline constexpr int kMaxAccelerators = 128;
inline constexpr int kMaxCores = 1024;

// What a processor sustains, in bytes or floating-point operations a second.
struct Rates {
  double bandwidth = 0;  // reading weights
  double cache_bandwidth = 0;
  double flops = 0;
  double expert_flops = 0;
  double attention_flops = 0;
  double values = 0;         // of hidden rows, through a layer's norms, rotation, routing and sums
  double layer_seconds = 0;  // the same operations' cost for no rows at all
  double overlap = 2;        // of reading and arithmetic: 1 adds their times, infinity takes the longer

  // Everything else follows from these two.
  static Rates typical(double bandwidth, double flops);

  double seconds(double reading, double computing) const;
};

// Machines of one kind. With accelerators, the memory and the rates are those of one accelerator.
struct Machines {
  int count = 1;
  int accelerators = 0;
  int cores = 1;
  double memory_bytes = 0;
  Rates rates;
  std::optional<Rates> one_core;  // by default an equal part

  int processors_each() const { return accelerators > 0 ? accelerators : 1; }
  int processors() const { return count * processors_each(); }

  // Of so many cores, while the others are idle.
  Rates rates_of(double threads) const;
};

struct LinkSpeed {
  double latency = 0;    // one way
  double bandwidth = 0;  // of each worker, in each direction
};

struct Hardware {
  Machines machines;
  std::optional<Machines> expert_machines;  // if there are any, `machines` run attention
  std::optional<double> link_latency;
  std::optional<double> link_bandwidth;

  // All workers would share one machine's cores and memory.
  bool is_local() const {
    return !expert_machines && machines.processors() == 1 && machines.accelerators == 0;
  }

  // By default shared memory on one machine, and ten-gigabit Ethernet otherwise.
  LinkSpeed link() const;
};

// Errors name `file` and the key.
Hardware hardware_from_json(const Json& json, const std::string& file);
Json hardware_to_json(const Hardware& hardware);

}  // namespace cleave::planner
