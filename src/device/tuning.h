#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace cleave {

// Choices that change how fast a device computes, and never what.
struct Tuning {
  int prefetch_bytes = 2048;
  int memory_streams = 2;
  int tile_tokens = 6;
  int expand_from_tokens = 5;
  int batch_input_kib = 384;
  int task_kib = 2048;
  int small_tasks = 4;
  int attention_tile_rows = 96;
  int split_context = 1;
  int huge_weight_pages = 1;
  int huge_cache_pages = 1;

  bool operator==(const Tuning&) const = default;
};

// One field of Tuning.
struct Knob {
  std::string_view name;
  std::string_view meaning;
  int Tuning::*value;
  std::vector<int> choices;  // all that it may be
  int off;                   // the choice that does without the optimisation
  bool at_load = false;      // it acts on what outlives a device: weights, the cache or the threads
};

std::span<const Knob> knobs();

// Whether one loaded model can serve both.
bool same_at_load(const Tuning& one, const Tuning& other);

}  // namespace cleave
