#include "scheduler/state_cache.h"

#include <algorithm>
#include <utility>

#include "scheduler/footprint.h"

namespace cleave {
namespace {

// A checkpoint is as large as many pages of other state, so most blocks get none.
constexpr int kCheckpointTokens = 4 * kPageTokens;

// Per kind. A busy server would only ask the system for them again.
constexpr size_t kSparePages = 16;

// The last position from which a repeat of the prompt can resume, as it must compute its last token.
int last_resume_point(int prompt_tokens) { return (prompt_tokens - 1) / kPageTokens * kPageTokens; }

}  // namespace

StateCache::StateCache(StateSpec spec, uint64_t budget_bytes, int chunk_tokens)
    : spec_(std::move(spec)),
      chunk_tokens_(chunk_tokens),
      tree_(kinds()),
      pool_(spec_, budget_bytes, tree_) {}

SequenceState StateCache::open(const std::string& scope) {
  return {.path = {tree_.enter_scope(scope)}, .pages = std::vector<std::vector<PageId>>(kinds())};
}

void StateCache::close(SequenceState& state) {
  // From the end, which is then evicted first: it is of no use without what comes before it.
  for (int block = state.position / kPageTokens; block >= 0; --block) {
    for (int kind = 0; kind < kinds(); ++kind) {
      if (block < std::ssize(state.pages[kind])) vacate(kind, state.pages[kind][block]);
    }
  }
  tree_.leave(state.path.back());
  state = {};
}

uint64_t StateCache::claim(const SequenceState& state, int length) const {
  uint64_t held = 0;
  for (int kind = 0; kind < kinds(); ++kind) {
    const StateKind& spec = spec_.kinds[kind];
    held += (state.pages[kind].size() - first_live_block(spec, state.position)) * spec.page_bytes;
  }
  return peak_bytes(spec_, state.position, length, chunk_tokens_) - held;
}

uint64_t StateCache::claim(const std::string& scope, Tokens tokens, int length) {
  SequenceState state = open(scope);
  const PrefixMatch found = match(state, tokens, true);
  uint64_t bytes = peak_bytes(spec_, found.position, length, chunk_tokens_);
  for (const PageRef page : shared_pages(found)) {
    if (pool_[page].holders > 0) bytes -= spec_.kinds[page.kind].page_bytes;
  }
  close(state);
  return bytes;
}

int StateCache::skip(SequenceState& state, Tokens tokens) {
  if (std::ssize(tokens) <= state.position) return state.position;
  PrefixMatch found = match(state, tokens, true);
  if (bytes_to_restore(found) > available_bytes()) found = match(state, tokens, false);
  if (found.known > found.position) state.fork = found.known;
  if (found.position > state.position) restore(state, found);
  return std::max(found.coming, state.position);
}

int StateCache::chunk_end(const SequenceState& state, int end, int prompt_tokens) const {
  if (std::ranges::count(spec_.kinds, Retention::slot, &StateKind::retention) == 0) return end;
  // The regular checkpoints inside a chunk are passed over, or chunks could never be large.
  if (const int regular = end / kCheckpointTokens * kCheckpointTokens;
      regular > state.position && end < last_resume_point(prompt_tokens)) {
    end = regular;
  }
  for (const int stop : {state.fork, last_resume_point(prompt_tokens)}) {
    if (stop > state.position) end = std::min(end, stop);
  }
  return end;
}

bool StateCache::reserve(SequenceState& state, int length) {
  const auto wanted = [&](int kind) -> size_t { return is_slot(kind) ? 1 : ceil_div(length, kPageTokens); };
  uint64_t bytes = 0;
  for (int kind = 0; kind < kinds(); ++kind) {
    bytes += (wanted(kind) - state.pages[kind].size()) * spec_.kinds[kind].page_bytes;
  }
  if (bytes > available_bytes()) return false;
  for (int kind = 0; kind < kinds(); ++kind) {
    while (state.pages[kind].size() < wanted(kind)) state.pages[kind].push_back(pool_.allocate(kind));
  }
  return true;
}

bool StateCache::extend(SequenceState& state, Tokens tokens, int prompt_tokens) {
  const int begin = state.position;
  const auto end = static_cast<int>(tokens.size());
  const int blocks = ceil_div(end, kPageTokens);
  if (!reserve(state, end)) return false;

  if (begin > 0 &&
      (begin % kCheckpointTokens == 0 || begin == state.fork || begin == last_resume_point(prompt_tokens))) {
    checkpoint(state);
  }

  for (int block = begin / kPageTokens; block < blocks; ++block) {
    const int first = block * kPageTokens;
    const int count = std::min(kPageTokens, end - first);
    PrefixNode* node = tree_.enter(state.path.back(), tokens.subspan(first, count), step_);
    for (int kind = 0; kind < kinds(); ++kind) {
      if (!is_slot(kind)) pool_.cache({kind, state.pages[kind][block]}, node);
    }
    if (count == kPageTokens) descend(state, node);
    tree_.leave(node);
  }
  state.position = end;
  return true;
}

void StateCache::finish_plan(StepPlan& plan, bool idle) {
  plan.releases = pool_.take_releases(idle ? 0 : kSparePages);
  plan.copies = copies_;
}

void StateCache::settle(SequenceState& state, int position) {
  for (int block = position / kPageTokens; block * kPageTokens < state.position; ++block) {
    const int written = std::min(kPageTokens, state.position - block * kPageTokens);
    for (int kind = 0; kind < kinds(); ++kind) {
      if (is_slot(kind)) continue;
      PageId& own = state.pages[kind][block];
      pool_[{kind, own}].written = written;
      if (written < kPageTokens) continue;

      // Another sequence may have computed the same block. The bits are the same, so one page will do.
      PrefixNode* node = state.path[block + 1];
      pool_.cache({kind, own}, node);
      pool_.hold({kind, node->pages[kind]});
      pool_.drop({kind, std::exchange(own, node->pages[kind])});
    }
  }
  expire(state, position);
}

void StateCache::finish_step() {
  for (const PageCopy& done : std::exchange(copies_, {})) {
    pool_[{done.kind, done.to}].origin = kNoPage;
    pool_.drop({done.kind, done.from});
    pool_.drop({done.kind, done.to});
  }
  ++step_;
}

PrefixMatch StateCache::match(const SequenceState& state, Tokens tokens, bool copies) {
  return match_prefix(spec_, tree_, pool_, state, tokens, copies, step_);
}

// The full pages that a sequence gains with the match, in the order of their blocks within each kind.
std::vector<PageRef> StateCache::shared_pages(const PrefixMatch& match) const {
  const int end = match.position / kPageTokens;
  const int first = end - static_cast<int>(match.blocks.size());
  std::vector<PageRef> pages;
  for (int kind = 0; kind < kinds(); ++kind) {
    if (is_slot(kind)) continue;
    for (int block = std::max(first, first_live_block(spec_.kinds[kind], match.position)); block < end;
         ++block) {
      pages.push_back({kind, match.blocks[block - first]->pages[kind]});
    }
  }
  return pages;
}

// The pages that the sequence goes on writing from: the match's tail, or its checkpoints.
std::vector<PageRef> StateCache::source_pages(const PrefixMatch& match) const {
  std::vector<PageRef> pages;
  for (int kind = 0; kind < kinds(); ++kind) {
    if (match.tail != nullptr) pages.push_back({kind, match.tail->pages[kind]});
    if (is_slot(kind) && !match.blocks.empty()) pages.push_back({kind, match.blocks.back()->pages[kind]});
  }
  return pages;
}

// A page that nobody holds, and that ends where the match does, loses nothing by being written on.
bool StateCache::can_append_to(PageRef page, const PrefixMatch& match) {
  return match.tail != nullptr && pool_[page].holders == 0 &&
         std::ssize(match.tail->tokens) == match.position % kPageTokens;
}

uint64_t StateCache::bytes_to_restore(const PrefixMatch& match) {
  uint64_t bytes = 0;
  const auto count_unheld = [&](PageRef page) {
    if (pool_[page].holders == 0) bytes += spec_.kinds[page.kind].page_bytes;
  };
  std::ranges::for_each(shared_pages(match), count_unheld);
  for (const PageRef page : source_pages(match)) {
    count_unheld(page);
    if (!can_append_to(page, match)) bytes += spec_.kinds[page.kind].page_bytes;
  }
  return bytes;
}

void StateCache::restore(SequenceState& state, const PrefixMatch& match) {
  // Everything is held before anything is allocated, since allocating evicts.
  const std::vector<PageRef> shared = shared_pages(match);
  for (const PageRef page : shared) pool_.hold(page);
  std::vector<PageRef> copied;
  std::vector<PageRef> continued;
  for (const PageRef page : source_pages(match)) {
    (can_append_to(page, match) ? continued : copied).push_back(page);
    pool_.hold(page);
  }
  for (PrefixNode* node : match.blocks) descend(state, node);

  const int from = std::exchange(state.position, match.position);
  for (int kind = 0; kind < kinds(); ++kind) {
    std::vector<PageId>& table = state.pages[kind];
    const size_t kept = is_slot(kind) ? 0 : from / kPageTokens;
    if (table.size() > kept) vacate(kind, table.back());
    table.resize(std::max<size_t>(kept, first_live_block(spec_.kinds[kind], match.position)), kNoPage);
  }
  expire(state, from);

  for (const PageRef page : shared) state.pages[page.kind].push_back(page.id);
  for (const PageRef page : continued) state.pages[page.kind].push_back(page.id);
  for (const PageRef page : copied) {
    state.pages[page.kind].push_back(copy(page, match.position % kPageTokens));
    pool_.drop(page);
  }
}

PageId StateCache::copy(PageRef from, int tokens) {
  // No copy reads what another of the same step writes, so the worker may make them in any order.
  if (pool_[from].origin != kNoPage) from.id = pool_[from].origin;
  pool_.hold(from);
  const PageRef to{from.kind, pool_.allocate(from.kind)};
  pool_.hold(to);
  pool_[to].written = tokens;
  pool_[to].origin = from.id;
  copies_.push_back({from.kind, from.id, to.id});
  return to.id;
}

void StateCache::checkpoint(const SequenceState& state) {
  PrefixNode* node = state.path.back();
  for (int kind = 0; kind < kinds(); ++kind) {
    if (!is_slot(kind) || node->pages[kind] != kNoPage) continue;
    if (spec_.kinds[kind].page_bytes > available_bytes()) continue;
    const PageRef saved{kind, copy({kind, state.pages[kind].front()}, 0)};
    pool_.cache(saved, node);
    pool_.drop(saved);
  }
}

// A sequence counts as a dependent of the last node of its path only, which keeps all the others.
void StateCache::descend(SequenceState& state, PrefixNode* child) {
  ++child->dependents;
  tree_.leave(state.path.back());
  state.path.push_back(child);
}

void StateCache::vacate(int kind, PageId& entry) {
  if (entry != kNoPage) pool_.drop({kind, std::exchange(entry, kNoPage)});
}

// Lets go of the pages that have left the window since position `from`.
void StateCache::expire(SequenceState& state, int from) {
  for (int kind = 0; kind < kinds(); ++kind) {
    const StateKind& spec = spec_.kinds[kind];
    for (int block = first_live_block(spec, from); block < first_live_block(spec, state.position); ++block) {
      vacate(kind, state.pages[kind][block]);
    }
  }
}

}  // namespace cleave
