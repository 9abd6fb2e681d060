#include "cluster/stepper.h"

#include <utility>

#include "base/log.h"
#include "cluster/clock.h"

namespace cleave {

Stepper::Stepper(std::unique_ptr<Worker> worker, const SchedulerOptions& options)
    : worker_(std::move(worker)), scheduler_(options) {
  worker_->reserve_state(options.budget_bytes);
}

std::vector<Progress> Stepper::step(const std::function<void()>& planned) {
  const Seconds begin = steady_seconds();
  const StepPlan& plan = scheduler_.plan(begin);
  planned();
  StepResult result;
  try {
    result = worker_->run(plan);
  } catch (const std::exception& error) {
    log::error("a step of {} sequences failed: {}", plan.chunks.size(), error.what());
    return scheduler_.fail(fmt::format("the model's step failed: {}", error.what()));
  }
  const Seconds end = steady_seconds();
  load_.batches += plan.chunks.empty() ? 0 : 1;
  for (const Chunk& chunk : plan.chunks) load_.rows += chunk.tokens.size();
  load_.busy_seconds += end - begin;
  return scheduler_.complete(std::move(result), end);
}

}  // namespace cleave
