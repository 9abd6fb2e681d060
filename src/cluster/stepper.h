#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "cluster/topology.h"
#include "scheduler/scheduler.h"
#include "worker/worker.h"

namespace cleave {

// A scheduler and the worker that it plans for.
class Stepper {
 public:
  Stepper(std::unique_ptr<Worker> worker, const SchedulerOptions& options);

  Scheduler& scheduler() { return scheduler_; }
  const WorkerLoad& load() const { return load_; }

  // `planned` is called before the step runs. A step that fails ends its sequences with the error.
  std::vector<Progress> step(const std::function<void()>& planned);

 private:
  std::unique_ptr<Worker> worker_;
  Scheduler scheduler_;
  WorkerLoad load_;
};

}  // namespace cleave
