#include <gtest/gtest.h>

#include <cstring>

#include "base/error.h"
#include "cluster/member/call_router.h"
#include "cluster/member/expert_frame.h"
#include "cluster/random_parts.h"

namespace cleave {
namespace {

using harness::random_parts;

TEST(ControlFrames, SurviveTheTripAndRefuseAnyOtherLength) {
  SequenceRequest request{
      7, {{.logit_bias = {{3, -1.5F}}, .seed = ~0ULL, .logprobs = 2}, {1, 2, 3}, 2}, 9, -1, "scope"};
  const std::string frame = encode_frame(ToWorker(AddSequence{request}));
  request = std::get<AddSequence>(decode_to_worker(frame)).request;
  EXPECT_EQ(request.start.history, (std::vector<TokenId>{1, 2, 3}));
  EXPECT_EQ(request.start.sampling.logit_bias.at(0).second, -1.5F);
  EXPECT_EQ(encode_frame(ToWorker(AddSequence{request})), frame);
  for (size_t size = 0; size < frame.size(); ++size)
    EXPECT_THROW(decode_to_worker(frame.substr(0, size)), Error);
  EXPECT_THROW(decode_to_worker(frame + "x"), Error);
  EXPECT_THROW(decode_to_worker("\xff"), Error);
}

TEST(ControlFrames, AFalseCountAllocatesNothing) {
  std::string frame = encode_frame(ToServer(Holding{{1}}));
  frame.replace(1, 4, "\xff\xff\xff\xff");
  EXPECT_THROW(decode_to_server(frame), Error);
}

// Whatever a request holds, it is refused or all its indices are in range.
TEST(DataFrames, DamageNeverLeadsOutOfBounds) {
  const ModelParts parts = random_parts();
  const FrameFormat format(parts, {.max_step_tokens = 4});
  Scratch memory;
  std::byte* buffer = memory.bytes(format.request_capacity());
  harness::Random random(1);
  int refused = 0;
  for (int round = 0; round < 2000; ++round) {
    const ExpertRequest sent = format.start_request({2, 2, 3, 2}, buffer);
    std::ranges::copy(std::array<ExpertCall, 3>{{{0, 4}, {1, 0}, {1, 2}}}, sent.calls.begin());
    std::ranges::copy(std::array{1, 3}, sent.ends.begin());
    const std::span frame(buffer, sent.frame.size());
    ASSERT_NO_THROW(format.read_request(frame));
    ASSERT_THROW(format.read_request(frame.first(random() % frame.size())), Error);
    const int32_t word = std::array{-1, 0, 1, 2, 3, 5, 1 << 30}[random() % 7];
    std::memcpy(buffer + 4 * (random() % 16), &word, sizeof word);
    try {
      const ExpertRequest read = format.read_request(frame);
      ASSERT_EQ(read.frame.size(), frame.size());
      for (const ExpertCall& call : read.calls) {
        ASSERT_LT(static_cast<unsigned>(call.row), 2);
        ASSERT_LT(static_cast<unsigned>(call.expert),
                  parts.model().layers.at(read.header.layer).ffn.experts.size());
      }
      ASSERT_TRUE(read.ends.front() > 0 && std::ranges::is_sorted(read.ends) &&
                  read.ends.back() == read.header.calls);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 500);
}

TEST(DataFrames, AReplyIsTheAnswerOrARefusal) {
  const ModelParts parts = random_parts();
  const FrameFormat format(parts, {.max_step_tokens = 4});
  Scratch memory;
  std::byte* buffer = memory.bytes(format.reply_capacity());
  EXPECT_TRUE(format.read_reply(format.start_reply(3, buffer), 3));
  EXPECT_FALSE(format.read_reply(format.start_reply(0, buffer), 3));
  EXPECT_THROW(format.read_reply(format.start_reply(2, buffer), 3), Error);
  EXPECT_THROW(format.read_reply(format.start_reply(3, buffer).first(70), 3), Error);
  EXPECT_THROW(format.read_reply({}, 3), Error);
}

TEST(CallRouter, ReplicasFillInAroundTheExpertsThatHaveNone) {
  const ModelParts parts = random_parts();
  CallRouter router(parts);
  router.set_routes({{{11, 1, {0, 1}}, {12, 3, {0}}}});
  std::vector<ExpertCall> calls(400, {0, 0});
  std::fill_n(calls.begin(), 60, ExpertCall{0, 1});
  std::vector<int> hosts;
  ASSERT_TRUE(router.route(0, calls, {true, true}, hosts));
  EXPECT_EQ(std::count(hosts.begin(), hosts.begin() + 60, 0), 60);
  EXPECT_EQ(std::ranges::count(hosts, 0), 100);

  ASSERT_TRUE(router.route(0, calls, {true, false}, hosts));
  EXPECT_EQ(std::ranges::count(hosts, 0), 400);
  EXPECT_FALSE(router.route(0, calls, {false, true}, hosts));
  EXPECT_THROW(router.set_routes({{{11, 1, {99}}}}), Error);
}

}  // namespace
}  // namespace cleave
