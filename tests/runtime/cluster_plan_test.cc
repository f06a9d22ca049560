// Plans for several K80 boxes. No test here touches a device or a network.
#include "absl/strings/str_cat.h"
#include "runtime/plan/cluster.h"
#include "runtime/plan/profiles.h"
#include "tests/runtime/flags.h"
#include "tools/convert/synth.h"

namespace tandem {
namespace {

class ClusterPlanTest : public testing::Test {
 protected:
  static ModelSpec The35B(DType type) { return DescribeModel(SynthesizeModel(kSynthLayers, type)).value(); }

  // With so many dies in each.
  static Machine Boxes(const std::vector<int>& dies, Network network = {}) {
    Machine machine = K80Machine({});
    machine.hosts.resize(dies.size());
    machine.network = network;
    for (size_t rank = 0; rank < dies.size(); ++rank)
      machine.rank_of_die.insert(machine.rank_of_die.end(), dies[rank], static_cast<int>(rank));
    machine.dies = K80Machine(std::vector<int>(machine.rank_of_die.size())).dies;
    return machine;
  }

  absl::StatusOr<Plan> Try(const std::string& flags, const Machine& machine) const {
    return MakePlan(spec_, ConfigOf("dies=cuda:0 draft=off ctx=4096 " + flags), machine);
  }

  ModelSpec spec_ = The35B(DType::kQ3_K);
};

TEST_F(ClusterPlanTest, GroupsStayWithinARankUnlessTheyAreAskedToSpan) {
  struct Case {
    std::vector<int> dies;
    std::string flags;
    int group_size;
  };
  for (const auto& [dies, flags, group_size] : std::vector<Case>{{{2, 2}, "", 2},
                                                                 {{4, 2}, "", 2},
                                                                 {{3, 3}, "scheme=tp", 3},
                                                                 {{3, 3}, "scheme=tp layer-split=1,1", 3},
                                                                 {{1, 1}, "", 1},
                                                                 {{1, 3}, "", 1},
                                                                 {{1, 1}, "scheme=tp", 2},
                                                                 {{2, 2}, "tp-size=4", 4}}) {
    ASSERT_OK_AND_ASSIGN(const Plan plan, Try(flags, Boxes(dies, {/*gbit_per_s=*/1000, /*latency_us=*/0})));
    EXPECT_OK(plan.fit);
    EXPECT_EQ(plan.arrangement.group_size, group_size) << testing::PrintToString(dies) << flags;
    EXPECT_EQ(plan.dies.size(), dies[0] + dies[1]);
    EXPECT_THAT(plan.comms, testing::ElementsAre(Comm::kNccl));
    EXPECT_EQ(ToString(plan.config.dies), "cuda:0");
  }
}

TEST_F(ClusterPlanTest, WhatNeedsOneProcessIsRefused) {
  for (const char* flags :
       {"scheme=stream", "stream-share=0.1", "scheme=single", "comm=peer", "comm=host", "dies=split:0"})
    EXPECT_THAT(ErrorOf(Try(flags, Boxes({1, 1})).status()), testing::HasSubstr("cannot span ranks"))
        << flags;
}

TEST_F(ClusterPlanTest, ATokenPaysTheLatencyOfEachCrossing) {
  // Stages: on to each further box, and the result back. A group of all: twice for each of 80 sums.
  for (const auto& [boxes, flags, crossings] :
       {std::tuple{2, "scheme=tp", 2}, {4, "scheme=tp", 4}, {4, "scheme=layer", 4}, {2, "tp-size=4", 161}}) {
    const std::vector<int> dies(boxes, 2);
    ASSERT_OK_AND_ASSIGN(const Plan near, Try(flags, Boxes(dies, {10, 0})));
    ASSERT_OK_AND_ASSIGN(const Plan far, Try(flags, Boxes(dies, {10, 1000})));
    EXPECT_NEAR(far.predicted_ms - near.predicted_ms, crossings, 0.01) << boxes << flags;
  }
}

TEST_F(ClusterPlanTest, APromptGoesNoFasterThanTheLinkCarriesIt) {
  constexpr double kGbitPerS = 0.001;
  constexpr double kTokensPerS = kGbitPerS * 1e9 / (2048 * 32);  // Of one residual in floats.
  for (const auto& [flags, senders] : {std::pair{"scheme=layer", 1}, {"scheme=tp", 2}}) {
    ASSERT_OK_AND_ASSIGN(const Plan plan, Try(flags, Boxes({2, 2}, {kGbitPerS, 100})));
    EXPECT_LT(plan.predicted_prefill_tokens_per_s, kTokensPerS / senders) << flags;
    EXPECT_GT(plan.predicted_prefill_tokens_per_s, 0.8 * kTokensPerS / senders) << flags;
  }
}

TEST_F(ClusterPlanTest, EachHostMustHoldItsOwnExperts) {
  Machine machine = Boxes({2, 2});
  ASSERT_OK_AND_ASSIGN(const Plan roomy, Try("host-experts=40", machine));
  const size_t first = roomy.dies[0].host_bytes + roomy.dies[1].host_bytes + spec_.embedding.bytes();
  machine.hosts[0].free_bytes = first;
  ASSERT_OK_AND_ASSIGN(const Plan enough, Try("host-experts=40", machine));
  EXPECT_OK(enough.fit);
  machine.hosts[1].free_bytes = first / 2;
  ASSERT_OK_AND_ASSIGN(const Plan lacking, Try("host-experts=40", machine));
  EXPECT_THAT(ErrorOf(lacking.fit), testing::HasSubstr("the host of rank 1 needs"));
}

TEST_F(ClusterPlanTest, TheRemedyIsMoreMachines) {
  spec_ = The35B(DType::kQ8_0);
  ASSERT_OK_AND_ASSIGN(const Plan plan, Try("host-experts=off", Boxes({1, 1})));
  EXPECT_THAT(ErrorOf(plan.fit), testing::HasSubstr("more machines (4 ranks)"));
}

}  // namespace
}  // namespace tandem
