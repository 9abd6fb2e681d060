#pragma once

#include <cstdint>

namespace cleave {

// Part `index` of `parts` near-equal runs of heads. It is a fraction because layers may differ in their
// number of heads.
struct HeadShare {
  int index = 0;
  int parts = 1;

  int first(int heads) const { return heads * index / parts; }
  int end(int heads) const { return heads * (index + 1) / parts; }
};

// Who does what in one step. It travels with the step, so nothing has to be rebuilt to change it.
struct Layout {
  uint64_t epoch = 0;  // a result counts only in the epoch that asked for it
  int rank = 0;        // of the worker that the step is for
  HeadShare kv_heads;  // whose state this rank holds and attends to
};

}  // namespace cleave
