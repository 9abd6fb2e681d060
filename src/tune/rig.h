#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cluster/model_parts.h"
#include "tune/metered_device.h"
#include "tune/sample.h"
#include "tune/workload.h"
#include "worker/worker.h"

namespace cleave::tune {

// What is measured, but for the tuning.
struct Setup {
  std::shared_ptr<const ModelParts> parts;
  std::string kernels;
  int threads = 1;
  std::vector<Workload> workloads;
};

// Of the weights and the cache.
uint64_t rig_bytes(const Setup& setup);

// A real worker with one copy of the weights, on which each workload can run any number of times, always on
// the same tokens and the same state.
class Rig final : private Instruments {
 public:
  // Digests take time, which is left out of the samples, but they also disturb the sampler's caches.
  enum class Digests : bool { off, on };

  Rig(Setup setup, const Tuning& tuning, Digests digests);

  // Whether `tuning` agrees with the first one in the knobs that act at load.
  bool can_run(const Tuning& tuning) const { return same_at_load(tuning, loaded_); }

  Sample run(int workload, const Tuning& tuning);

  void renew_devices() { device_->renew(); }

  // Of the last run.
  const Meter& meter() const { return meter_; }

  ThreadPool& pool() const { return *pool_; }

 private:
  struct Script {
    StepPlan reset;
    std::vector<StepPlan> steps;
  };

  std::unique_ptr<Device> make_device(ThreadPool& pool) override;
  void before_head() override;
  void before_sampling(Rows logits) override;
  void after_sampling() override;

  void write_scripts();

  Setup setup_;
  Tuning loaded_;
  Digests digests_;
  Meter meter_;
  ThreadPool* pool_ = nullptr;       // the worker's
  MeteredDevice* device_ = nullptr;  // the worker's
  std::unique_ptr<Worker> worker_;
  std::vector<Script> scripts_;

  uint64_t digest_ = 0;
  Seconds digest_seconds_ = 0;
  Seconds sampling_since_ = 0;
};

}  // namespace cleave::tune
