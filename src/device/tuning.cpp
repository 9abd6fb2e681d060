#include "device/tuning.h"

#include <algorithm>

namespace cleave {

std::span<const Knob> knobs() {
  static const std::vector<Knob> all{
      {"prefetch_bytes",
       "how far ahead weights are prefetched; at 0, only as they are read",
       &Tuning::prefetch_bytes,
       {0, 512, 1024, 2048, 4096, 8192},
       0},
      {"memory_streams",
       "stretches of a matrix that a thread reads at once",
       &Tuning::memory_streams,
       {1, 2, 4},
       1},
      {"tile_tokens",
       "tokens that share one pass over a panel of weights",
       &Tuning::tile_tokens,
       {1, 2, 4, 6},
       1},
      {"expand_from_tokens",
       "tokens for which a panel of narrow codes is unpacked only once",
       &Tuning::expand_from_tokens,
       {3, 5, 9, 17, 1 << 20},
       1 << 20},
      {"batch_input_kib",
       "activations kept in the cache while a matrix streams past",
       &Tuning::batch_input_kib,
       {96, 192, 384, 768, 1 << 20},
       1 << 20},
      {"task_kib",
       "work in one task, where there is enough for several a thread",
       &Tuning::task_kib,
       {256, 512, 1024, 2048, 8192, 1 << 20},
       1 << 20},
      {"small_tasks",
       "tasks at the end of an operation, for each thread, that even out when they finish",
       &Tuning::small_tasks,
       {0, 2, 4, 8},
       0},
      {"attention_tile_rows",
       "query rows that share one pass over keys and values",
       &Tuning::attention_tile_rows,
       {6, 48, 96, 192},
       6},
      {"split_context", "whether threads may share one head's context", &Tuning::split_context, {0, 1}, 0},
      {"huge_weight_pages", "whether weights lie in huge pages", &Tuning::huge_weight_pages, {0, 1}, 0, true},
      {"huge_cache_pages",
       "whether the cache lies in huge pages",
       &Tuning::huge_cache_pages,
       {0, 1},
       0,
       true},
  };
  return all;
}

bool same_at_load(const Tuning& one, const Tuning& other) {
  return std::ranges::all_of(
      knobs(), [&](const Knob& knob) { return !knob.at_load || one.*knob.value == other.*knob.value; });
}

}  // namespace cleave
