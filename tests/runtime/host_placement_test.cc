// When the planner keeps experts in host memory, and how many. No test here touches a device.
#include "runtime/plan/host_placement.h"

#include "absl/strings/str_cat.h"
#include "runtime/plan/profiles.h"
#include "tests/runtime/flags.h"
#include "tools/convert/synth.h"
#include "tools/convert/tiny_model.h"

namespace tandem {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;

class HostPlacementTest : public testing::Test {
 protected:
  static ModelSpec The35B(DType type) { return DescribeModel(SynthesizeModel(kSynthLayers, type)).value(); }

  absl::StatusOr<Plan> Try(const std::string& flags, const ModelSpec& spec) const {
    return MakePlan(spec, ConfigOf("dies=cuda:0,1 draft=off " + flags), machine_);
  }

  static size_t Sum(const Plan& plan, size_t DiePlan::*field) {
    size_t sum = 0;
    for (const DiePlan& die : plan.dies) sum += die.*field;
    return sum;
  }

  const ModelSpec too_large_ = The35B(DType::kQ6_K);
  Machine machine_ = K80Machine({0, 1});
};

TEST_F(HostPlacementTest, LayersAreSpreadEvenly) {
  EXPECT_THAT(SpreadHostLayers(too_large_, 4), ElementsAre(9, 19, 29, 39));
  for (int count = 0; count <= kSynthLayers; ++count)
    EXPECT_EQ(SpreadHostLayers(too_large_, count).size(), count);
}

TEST_F(HostPlacementTest, AModelThatFitsStaysOnTheDiesEvenWhereOneDieWouldNeedTheHost) {
  machine_.on_offer = true;
  ASSERT_OK_AND_ASSIGN(const Plan plan, Try("", The35B(DType::kQ3_K)));
  EXPECT_EQ(plan.config.host_experts, 0);
  EXPECT_EQ(Sum(plan, &DiePlan::host_bytes), 0);
  EXPECT_EQ(plan.config.chunk, 512);
}

TEST_F(HostPlacementTest, AutoTakesTheFewestLayersAndNamesThePrice) {
  for (const std::string scheme : {"tp", "layer", "stream", "single"}) {
    ASSERT_OK_AND_ASSIGN(const Plan plan, Try("scheme=" + scheme, too_large_));
    ASSERT_OK(plan.fit);
    const int layers = plan.config.host_experts.value_or(0);
    EXPECT_GE(plan.config.context, 32768);
    EXPECT_EQ(plan.config.chunk, plan.arrangement.stage_layers.size() == 1 ? 2048 : 512) << scheme;
    EXPECT_THAT(plan.choices, Contains(AllOf(HasSubstr(absl::StrCat("--host-experts ", layers, " (")),
                                             HasSubstr("where larger dies would give"))));
    // 256 experts have three matrices each, of which a token reads 8.
    constexpr size_t kLayerBytes = RowBytes(DType::kQ6_K, 2048) * 512 * 3 * 256;
    const size_t norm_bytes = sizeof(float) * 2048 * plan.arrangement.group_size;
    EXPECT_EQ(Sum(plan, &DiePlan::host_bytes), layers * (kLayerBytes + norm_bytes));
    EXPECT_EQ(plan.host_bytes_per_token, layers * kLayerBytes / 32);

    const std::string fewer =
        absl::StrCat("scheme=", scheme, " ctx=32768 chunk=", plan.config.chunk, " host-experts=", layers - 1);
    ASSERT_OK_AND_ASSIGN(const Plan tight, Try(fewer, too_large_));
    EXPECT_THAT(ErrorOf(tight.fit), HasSubstr("--host-experts auto")) << scheme;
  }
}

TEST_F(HostPlacementTest, FewerLayersAndAShorterChunkWinIfTheyAreFasterInBothWays) {
  machine_ = K80Machine({0, 1, 2, 3});
  const std::string flags = "dies=cuda:0,1,2,3 scheme=layer ctx=32768 die-memory=7GiB";
  ASSERT_OK_AND_ASSIGN(const Plan plan, Try(flags, too_large_));
  ASSERT_OK_AND_ASSIGN(const Plan whole_chunk, Try(flags + " chunk=2048", too_large_));
  ASSERT_OK(plan.fit);
  ASSERT_OK(whole_chunk.fit);
  EXPECT_GT(plan.config.host_experts, 0);
  EXPECT_LT(plan.config.host_experts, whole_chunk.config.host_experts);
  EXPECT_LT(plan.predicted_ms, whole_chunk.predicted_ms);
  EXPECT_GT(plan.predicted_prefill_tokens_per_s, whole_chunk.predicted_prefill_tokens_per_s);
  EXPECT_THAT(plan.choices, Contains(HasSubstr(absl::StrCat("--chunk ", plan.config.chunk, " ("))));
}

TEST_F(HostPlacementTest, AUsefulContextIsNotPaidForWithSpeed) {
  const ModelSpec spec = The35B(DType::kQ3_K);
  for (const int context : {24576, 8192}) {
    ASSERT_OK_AND_ASSIGN(const Plan sized, Try(absl::StrCat("scheme=tp chunk=128 ctx=", context), spec));
    const size_t cap = std::max(sized.dies[0].total_bytes, sized.dies[1].total_bytes);
    ASSERT_OK_AND_ASSIGN(const Plan plan, Try(absl::StrCat("scheme=tp die-memory=", cap, "B"), spec));
    EXPECT_EQ(plan.config.host_experts > 0, context == 8192);
    EXPECT_EQ(plan.config.context >= 32768, context == 8192);
  }
}

TEST_F(HostPlacementTest, EachLayerOnTheHostCostsDecodeAndALongerChunkRepaysPrefill) {
  const ModelSpec spec = The35B(DType::kQ3_K);
  double ms = 0;
  for (const int layers : {0, 1, 10, 40}) {
    ASSERT_OK_AND_ASSIGN(const Plan plan, Try(absl::StrCat("scheme=tp host-experts=", layers), spec));
    EXPECT_GT(plan.predicted_ms, ms);
    ms = plan.predicted_ms;
    EXPECT_GT(ms, static_cast<double>(plan.host_bytes_per_token) / 60e6);
    EXPECT_EQ(plan.barriers_per_token, 80);
  }
  ASSERT_OK_AND_ASSIGN(const Plan fetching, Try("scheme=tp host-experts=40", spec));
  ASSERT_OK_AND_ASSIGN(const Plan computing, Try("scheme=tp host-experts=40 chunk=256", spec));
  EXPECT_GT(fetching.predicted_prefill_tokens_per_s, computing.predicted_prefill_tokens_per_s);
}

TEST_F(HostPlacementTest, ASlowerHostFetchesSoonerAndAnyFetchesAWholeChunk) {
  const auto fetch_rows = [&](const std::string& flags) {
    return Try(flags, too_large_)->capacity.fetch_rows;
  };
  const int usual = fetch_rows("");
  EXPECT_THAT(usual, AllOf(testing::Gt(65), testing::Lt(2048)));
  EXPECT_EQ(fetch_rows("threads=256"), 2048);
  EXPECT_EQ(Try("scheme=tp threads=256 die-memory=6GiB", too_large_)->config.chunk, 2048);
  machine_.hosts[0].thread_speed = 0.4;
  EXPECT_LT(fetch_rows(""), usual);
}

TEST_F(HostPlacementTest, WhatExceedsTheHostTooIsRefused) {
  machine_.hosts[0].free_bytes = size_t{2} << 30;
  for (const char* flags : {"", "host-experts=20"}) {
    ASSERT_OK_AND_ASSIGN(const Plan plan, Try(flags, too_large_));
    EXPECT_THAT(ErrorOf(plan.fit), AllOf(HasSubstr("does not fit in host memory either"),
                                         HasSubstr("has 2048 MiB free"), HasSubstr("more dies")));
  }
}

TEST_F(HostPlacementTest, ACountThatTheModelLacksIsRefused) {
  EXPECT_THAT(ErrorOf(Try("host-experts=41", too_large_).status()), HasSubstr("has 40 layers with experts"));
  const ModelSpec dense = DescribeModel(TinyModel("llama").Build()).value();
  EXPECT_THAT(ErrorOf(Try("host-experts=1", dense).status()), HasSubstr("has no routed experts"));
  EXPECT_OK(Try("host-experts=off", dense).status());
}

}  // namespace
}  // namespace tandem
