#pragma once

namespace cleave {

// The largest number from 1 to `limit` that passes a test which all smaller ones pass too, or else 0.
template <class Test>
int largest_where(int limit, const Test& passes) {
  int low = 0;
  while (low < limit) {
    const int middle = limit - (limit - low) / 2;
    if (passes(middle)) {
      low = middle;
    } else {
      limit = middle - 1;
    }
  }
  return low;
}

}  // namespace cleave
