#include "worker/state_memory.h"

#include <cstring>

namespace cleave {

StateMemory::StateMemory(const StateSpec& spec, uint64_t budget_bytes, PageSize pages)
    : kinds_(spec.kinds),
      kind_bytes_(round_up(budget_bytes, kHugePageBytes)),
      memory_(kinds_.size() * kind_bytes_, pages) {}

void StateMemory::copy(const PageCopy& copy) {
  std::memmove(page(copy.kind, copy.to), page(copy.kind, copy.from), kinds_[copy.kind].page_bytes);
}

void StateMemory::release(const PageRelease& release) {
  memory_.release(offset(release.kind, release.page), kinds_[release.kind].page_bytes);
}

}  // namespace cleave
