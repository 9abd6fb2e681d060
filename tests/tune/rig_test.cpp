#include "tune/rig.h"

#include <gtest/gtest.h>

#include <set>

#include "base/error.h"
#include "tune/tuning_contest.h"
#include "worker/random_model.h"

namespace cleave::tune {
namespace {

Setup setup_for(const ModelSpec& model, int threads, std::vector<Workload> workloads) {
  return {
      std::make_shared<const ModelParts>(model, std::make_shared<harness::RandomCheckpoint>(), Precision{}),
      available_kernels().front(), threads, std::move(workloads)};
}

// A depth inside a page, and beyond one span of attention.
std::vector<Workload> small_workloads() {
  return {
      {"decode", 1, 300, 1, 2}, {"crowd", 3, 63, 1, 2}, {"prefill", 1, 0, 40, 1}, {"long", 1, 300, 40, 1}};
}

TEST(Workloads, FitAnyContext) {
  for (const int context : {1, 2, 9, 100, 512, 4096, 4607, 100'000}) {
    for (const Workload& workload : choose_workloads({}, std::nullopt, context)) {
      EXPECT_LE(workload.end(), context);
      EXPECT_GE(workload.depth, 0);
      EXPECT_GE(workload.tokens * workload.steps, 1);
    }
  }
  EXPECT_EQ(choose_workloads({"long-prefill"}, std::nullopt, 8192).at(0).depth, 4096);
  EXPECT_EQ(choose_workloads({"long-prefill"}, 7680, 8192).at(0).depth, 7680);
  EXPECT_THROW(choose_workloads({"long-prefill"}, 7681, 8192), Error);
}

TEST(Rig, GivesTheSameDigestsWithEveryChoiceOfEveryKnob) {
  const std::vector<Workload> workloads = small_workloads();
  Rig reference(setup_for(harness::random_model(), 1, workloads), {}, Rig::Digests::on);
  std::vector<uint64_t> digests(workloads.size());
  for (int i = 0; i < std::ssize(workloads); ++i) digests[i] = reference.run(i, {}).digest;
  EXPECT_EQ(std::set(digests.begin(), digests.end()).size(), digests.size());

  TuningContest contest(setup_for(harness::random_model(), 2, workloads));
  for (const Knob& knob : knobs()) {
    for (const int choice : knob.choices) {
      Tuning tuning;
      tuning.*knob.value = choice;
      contest.enter({}, tuning);
      if (choice == knob.off) contest.renew();
      for (int i = 0; i < std::ssize(workloads); ++i)
        EXPECT_EQ(contest.run(Side::candidate, i).digest, digests[i])
            << knob.name << choice << workloads[i].name;
    }
  }
}

TEST(Rig, DigestsShowAChangeInTheLastBitsOfTheLogits) {
  ModelSpec nudged = harness::random_model();
  nudged.logit_scale = std::nextafter(nudged.logit_scale, 5.0F);
  Rig one(setup_for(harness::random_model(), 1, small_workloads()), {}, Rig::Digests::on);
  Rig other(setup_for(nudged, 1, small_workloads()), {}, Rig::Digests::on);
  for (int i = 0; i < 4; ++i) EXPECT_NE(one.run(i, {}).digest, other.run(i, {}).digest);
}

TEST(Rig, CountsEachOperationsWork) {
  Rig rig(setup_for(harness::random_model(), 1, {{"pair", 1, 100, 2, 1}}), {}, Rig::Digests::off);
  const Sample sample = rig.run(0, {});
  Meter meter = rig.meter();
  const auto floats = [&](Operation operation) {
    return meter[operation].multiply_adds[static_cast<int>(Arithmetic::float32)];
  };
  // Three layers of width 24, of which the last takes only the sampled row past its attention.
  EXPECT_EQ(floats(Operation::qkv), 3 * 2 * 24 * (32 + 16 + 16));
  EXPECT_EQ(meter[Operation::qkv].bytes, 3 * 4 * 24 * (32 + 16 + 16));
  EXPECT_EQ(floats(Operation::output), 3 * 2 * 24 * 32);
  EXPECT_EQ(floats(Operation::router), (2 + 1) * 24 * 5);
  EXPECT_EQ(floats(Operation::experts), (2 * 2 + 2 + 2) * 3 * 24 * 20);
  EXPECT_EQ(floats(Operation::head), 24 * 50);
  // The first layer has a window of 70. Four heads of 8 meet keys, then values.
  EXPECT_EQ(meter[Operation::attention].multiply_adds[static_cast<int>(Arithmetic::bf16)],
            (70 + 70 + 2 * (101 + 102)) * 4 * 8 * 2);
  EXPECT_EQ(meter[Operation::attention].bytes,
            (71 + 2 * 102) * 2 * kv_head_bytes(8, CacheFormat::bf16) / kPageTokens);
  EXPECT_EQ(meter[Operation::sampler].calls, 1);
  EXPECT_NEAR(meter.total().seconds, sample.seconds, 1e-9);
}

}  // namespace
}  // namespace cleave::tune
