#include "device/cpu/reordered_inputs.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/numbers.h"
#include "device/cpu/work_split.h"

namespace cleave::cpu {

void ReorderedInputs::add(std::span<const std::byte*> rows, const std::vector<int32_t>& order,
                          const InputForm& form) {
  for (const std::byte*& row : rows) {
    jobs_.push_back({&row, &order, &form, bytes_});
    bytes_ += ceil_div<size_t>(order.size(), kBlockCols) * form.block_bytes;
  }
}

void ReorderedInputs::prepare(ThreadPool& pool) {
  if (jobs_.empty()) return;
  std::byte* memory = memory_.bytes(bytes_);
  for_each_row(pool, static_cast<int>(jobs_.size()), 16 * std::ssize(*jobs_[0].order), [&](int index) {
    const Job& job = jobs_[index];
    const auto* values = reinterpret_cast<const float*>(std::exchange(*job.row, memory + job.offset));
    std::array<float, 8 * kBlockCols> sorted{};
    for (size_t first = 0; first < job.order->size(); first += sorted.size()) {
      const auto count = static_cast<int>(std::min(sorted.size(), job.order->size() - first));
      for (int i = 0; i < count; ++i) sorted[i] = values[(*job.order)[first + i]];
      job.form->prepare(
          {sorted.data(), 0, 1, count, &memory, job.offset + first / kBlockCols * job.form->block_bytes});
    }
  });
  clear();
}

void ReorderedInputs::clear() {
  jobs_.clear();
  bytes_ = 0;
}

}  // namespace cleave::cpu
