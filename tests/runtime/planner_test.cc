// Stages, memory counts and predictions. No test here touches a device.
#include "runtime/plan/planner.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "runtime/plan/cost.h"
#include "runtime/plan/lower.h"
#include "runtime/plan/profiles.h"
#include "runtime/plan/stages.h"
#include "tests/runtime/flags.h"
#include "tests/runtime/planned_models.h"
#include "tests/support/status_matchers.h"
#include "tools/convert/synth.h"
#include "tools/convert/tiny_model.h"

namespace tandem {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

constexpr size_t kMiB = size_t{1} << 20;

TEST(StagesTest, SharesRoundToWholeLayers) {
  EXPECT_THAT(SplitByShares(40, {3, 1}), ElementsAre(30, 10));
  EXPECT_THAT(SplitByShares(5, {0.1, 0, 0.1, 0.1}), ElementsAre(2, 0, 1, 2));
  EXPECT_THAT(SplitByShares(1, {1, 1, 1}), ElementsAre(0, 1, 0));
}

TEST(StagesTest, NoOtherSplitHasAnEmptierFullestStage) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<double> bytes(2 + random() % 9);
    std::vector<double> room(3);
    for (std::vector<double>* values : {&bytes, &room}) {
      for (double& value : *values) value = static_cast<double>(1 + random() % 50);
    }
    const int layers = static_cast<int>(bytes.size()) - 1;
    const auto fullest = [&](int a, int b) {
      const auto sum = [&](int begin, int end) {
        return std::accumulate(bytes.begin() + begin, bytes.begin() + end, 0.0);
      };
      return std::max({sum(0, a) / room[0], sum(a, b) / room[1], sum(b, layers + 1) / room[2]});
    };
    const std::vector<int> split = SplitByRoom(bytes, room);
    ASSERT_EQ(split[0] + split[1] + split[2], layers);
    for (int a = 0; a <= layers; ++a) {
      for (int b = a; b <= layers; ++b) ASSERT_LE(fullest(split[0], split[0] + split[1]), fullest(a, b));
    }
  }
}

// Plans the 35B for K80 dies, which a test may change first.
class PlannerTest : public testing::Test {
 protected:
  void UseDies(int count) {
    devices_.resize(count);
    std::iota(devices_.begin(), devices_.end(), 0);
    machine_ = K80Machine(devices_);
  }

  // host_placement_test.cc has the plans that keep experts in host memory.
  absl::StatusOr<Plan> Try(const std::string& flags, const ModelSpec& spec = FullSize()) const {
    RunConfig config = ConfigOf("host-experts=off " + flags);
    config.dies.kind = DieKind::kCuda;
    config.dies.devices = devices_;
    return MakePlan(spec, config, machine_);
  }

  Plan PlanOf(const std::string& flags) const { return Try(flags).value(); }

  static double Sum(const Plan& plan, size_t DiePlan::*field) {
    double sum = 0;
    for (const DiePlan& die : plan.dies) sum += static_cast<double>(die.*field);
    return sum;
  }

  std::vector<int> devices_ = {0, 1};
  Machine machine_ = K80Machine(devices_);
};

TEST_F(PlannerTest, SequencesShareAPoolThatTakesTheSpareMemory) {
  RunConfig config = PlanOf("ctx=32768 scheme=tp comm=peer").config;  // Auto leaves room for NCCL too.
  config.sequences = 32;
  EXPECT_TRUE(absl::IsResourceExhausted(MakePlan(FullSize(), config, machine_).value().fit));
  config.cache_tokens = 0;
  const Plan shared = MakePlan(FullSize(), config, machine_).value();
  EXPECT_OK(shared.fit);
  EXPECT_GT(shared.config.cache_tokens, 4 * 32768);
  EXPECT_NEAR(1.0 * shared.dies[0].total_bytes / shared.dies[0].capacity_bytes, 63 / 64.0, 0.005);
  config.cache_tokens = 32 * 32768;
  EXPECT_THAT(ErrorOf(MakePlan(FullSize(), config, machine_).value().fit), HasSubstr("no --cache-tokens"));
}

TEST_F(PlannerTest, CountsWeightsAndCachesOnce) {
  double file_bytes = 0;
  for (const Weight& weight : FullSize().weights) file_bytes += static_cast<double>(weight.tensor.bytes());
  // 30 layers of state and convolution history; 10 of keys and values for 2 heads of 256.
  const double state = 30.0 * (32 * 128 * 128 + 4 * 8192) * sizeof(float);
  const double cached = 10.0 * 2 * 2 * 256 * (32768 + kPageTokens);  // The pool has a spare page.
  for (const char* scheme : {"tp", "stream", "layer"}) {
    for (const auto& [kv, bytes] :
         {std::pair{"f16", 2.0}, std::pair{"q8_0", 34 / 32.0}, std::pair{"f32", 4.0}}) {
      const Plan plan = PlanOf(absl::StrCat("draft=off ctx=32768 scheme=", scheme, " kv=", kv));
      EXPECT_OK(plan.fit);
      EXPECT_OK(Validate(plan.config));
      EXPECT_NEAR(Sum(plan, &DiePlan::weight_bytes) / file_bytes, 1.005, 0.005) << scheme;
      EXPECT_EQ(Sum(plan, &DiePlan::cache_bytes), state + cached * bytes) << scheme << " " << kv;
      const DiePlan& die = plan.dies[1];
      EXPECT_EQ(die.total_bytes,
                die.weight_bytes + die.cache_bytes + die.work_bytes + die.link_bytes + 507 * kMiB / 2);
    }
  }
}

TEST_F(PlannerTest, WindowedLayersTakeRingsUnlessThePoolIsSmaller) {
  TinyModel m("gemma4");
  m.window = 1024, m.context = 1 << 17;
  const ModelSpec spec = DescribeModel(m.Build()).value();
  // Of one layer each, the windowed and the global.
  const auto pages = [&](const std::string& flags, int sequences, std::optional<int> cache_tokens = {}) {
    RunConfig config = ConfigOf("dies=cuda:0,1 scheme=tp chunk=512 " + flags);
    config.sequences = sequences;
    config.cache_tokens = cache_tokens;
    const Plan plan = MakePlan(spec, config, machine_).value();
    const double all = Sum(plan, &DiePlan::cache_bytes) / (2.0 * 2 * m.kv_heads * m.head_dim * kPageTokens);
    return std::pair(all - plan.capacity.pages, plan.capacity.pages);
  };
  constexpr double kRing = (1024.0 + 512) / kPageTokens + 1;
  EXPECT_EQ(pages("ctx=32768", 3), std::pair(3 * kRing, 3 * 512 + 1));
  EXPECT_EQ(pages("", 1), std::pair(kRing, 2048 + 1));
  EXPECT_EQ(pages("ctx=1024", 3), std::pair(3 * 16 + 1.0, 3 * 16 + 1));
  EXPECT_EQ(pages("ctx=32768", 64, 32768), std::pair(512 + 1.0, 512 + 1));
  EXPECT_EQ(pages("ctx=32768", 64, 0), std::pair(64 * kRing, (64 + 16) * 512 + 1));
}

TEST_F(PlannerTest, TheRefusalNamesTheLargestContextThatFits) {
  for (const char* flags : {"scheme=tp", "scheme=layer kv=q8_0 die-memory=9GiB", "scheme=auto chunk=512"}) {
    const std::string message = ErrorOf(PlanOf(absl::StrCat(flags, " ctx=2000000")).fit);
    ASSERT_THAT(message, AllOf(HasSubstr(" bytes: "), HasSubstr("largest context that fits is --ctx ")));
    const int largest = std::stoi(message.substr(message.rfind(' ')));
    EXPECT_OK(PlanOf(absl::StrCat(flags, " ctx=", largest)).fit);
    EXPECT_TRUE(absl::IsResourceExhausted(PlanOf(absl::StrCat(flags, " ctx=", largest + 1)).fit)) << flags;
  }
  EXPECT_THAT(ErrorOf(PlanOf("scheme=single").fit), HasSubstr("No --ctx fits"));
}

TEST_F(PlannerTest, TheRefusalNamesJustTheRemediesThatWork) {
  const auto refusal = [&](const std::string& flags, int sequences) {
    RunConfig config = ConfigOf("dies=cuda:0,1 host-experts=off " + flags);
    config.sequences = sequences;
    return ErrorOf(MakePlan(FullSize(), config, machine_)->fit);
  };
  EXPECT_THAT(
      refusal("ctx=131072", 4),
      AllOf(HasSubstr("any one of: fewer sequences (--parallel 3); --kv q8_0; more dies (3 of this kind); "
                      "--host-experts auto. "),
            HasSubstr("largest context")));
  EXPECT_THAT(refusal("ctx=262144", 4), AllOf(HasSubstr("(--parallel 1)"), Not(HasSubstr("--kv"))));
  EXPECT_THAT(refusal("scheme=single", 1), AllOf(HasSubstr("--scheme auto;"), Not(HasSubstr("--kv"))));
  EXPECT_THAT(refusal("die-memory=6GiB", 1), HasSubstr("a larger --die-memory"));
  EXPECT_THAT(refusal("die-memory=300MiB layer-split=9,1", 1),
              HasSubstr("together: a larger --die-memory; another --layer-split, or none. "));
  for (DieInfo& die : machine_.dies) die.free_bytes = 300 * kMiB;
  EXPECT_THAT(refusal("", 1), HasSubstr("No setting makes room"));
}

TEST_F(PlannerTest, TheChunkGivesWayAndThenTheContextButOnlyOnAuto) {
  const Plan roomy = PlanOf("scheme=tp ctx=32768 draft=off");
  EXPECT_EQ(std::pair(roomy.config.chunk, roomy.config.context), std::pair(512, 32768));
  const size_t needed = std::max(roomy.dies[0].total_bytes, roomy.dies[1].total_bytes);
  const auto short_of = [&](size_t bytes) {
    return absl::StrCat("scheme=tp die-memory=", needed - bytes, "B");
  };

  const Plan tight = PlanOf(short_of(1));
  EXPECT_EQ(std::pair(tight.config.chunk, tight.config.context), std::pair(256, 32768));
  const Plan tighter = PlanOf(short_of(200 * kMiB));
  EXPECT_OK(tighter.fit);
  EXPECT_LT(tighter.config.chunk, 512);
  EXPECT_THAT(tighter.choices, Contains(HasSubstr("cut to what fits")));
  EXPECT_FALSE(PlanOf(absl::StrCat(short_of(200 * kMiB), " ctx=", tighter.config.context + 256)).fit.ok());

  const Plan by_hand = PlanOf(short_of(1) + " chunk=512 ctx=32768");
  EXPECT_THAT(ErrorOf(by_hand.fit), HasSubstr("under --die-memory"));
  EXPECT_EQ(std::pair(by_hand.config.chunk, by_hand.config.context), std::pair(512, 32768));
}

TEST_F(PlannerTest, DraftsComeBeforeAContextOnAutoPastTheBasicOne) {
  for (const DType type : {DType::kQ3_K, DType::kQ4_K}) {
    const ModelSpec spec =
        DescribeModel(SynthesizeModel(kSynthLayers, type, /*pure=*/false, /*mtp=*/true)).value();
    const Plan plain = Try("draft=off", spec).value();
    const Plan chosen = Try("", spec).value();
    EXPECT_EQ(chosen.config.draft, Draft::kMtp);
    EXPECT_GE(chosen.config.context, 32768);
    EXPECT_LT(chosen.config.context, plain.config.context);
    const Plan by_hand = Try(absl::StrCat("ctx=", plain.config.context), spec).value();
    EXPECT_OK(by_hand.fit);
    EXPECT_EQ(by_hand.config.context, plain.config.context);
  }
  const Plan short_context = PlanOf("die-memory=7500MiB draft-tokens=3");
  EXPECT_LT(short_context.config.context, 32768);
  EXPECT_EQ(short_context.config.draft, Draft::kOff);
  EXPECT_OK(Validate(short_context.config));
  EXPECT_THAT(PlanOf("chunk=1").choices, Contains(HasSubstr("--draft off (--chunk 1 leaves no row")));
}

TEST_F(PlannerTest, TheContextGrowsIntoSpareMemoryAtNoCostInSpeed) {
  const Plan basic = PlanOf("ctx=32768");
  EXPECT_EQ(PlanOf("").config.context, FullSize().context);

  const Plan capped = PlanOf("die-memory=9000MiB");
  EXPECT_OK(capped.fit);
  EXPECT_GT(capped.config.context, 100000);
  EXPECT_EQ(capped.config.context % 256, 0);
  EXPECT_THAT(capped.choices, Contains(HasSubstr("cut to what fits")));
  EXPECT_EQ(std::pair(capped.config.scheme, capped.config.chunk),
            std::pair(basic.config.scheme, basic.config.chunk));
  for (const DiePlan& die : capped.dies) EXPECT_GT(die.total_bytes, die.capacity_bytes * 0.95);
  EXPECT_OK(PlanOf(absl::StrCat("die-memory=9000MiB comm=nccl chunk=512 ctx=", capped.config.context)).fit);

  for (DieInfo& die : machine_.dies) die.can_page = true;
  const Plan managed = PlanOf("scheme=tp die-memory=9000MiB memory=managed");
  EXPECT_EQ(managed.config.context, capped.config.context);
  for (const DiePlan& die : managed.dies) EXPECT_EQ(die.paged_bytes, 0U);
}

TEST_F(PlannerTest, StagesFollowFreeMemoryOrTheSplitThatWasGiven) {
  EXPECT_THAT(PlanOf("scheme=layer").arrangement.stage_layers, ElementsAre(20, 20));
  const Plan by_hand = PlanOf("scheme=layer layer-split=9,1");
  EXPECT_THAT(by_hand.arrangement.stage_layers, ElementsAre(36, 4));
  EXPECT_THAT(ErrorOf(by_hand.fit), AllOf(HasSubstr("(cuda:0)"), HasSubstr("another --layer-split")));

  machine_.dies[0].free_bytes = 5500 * kMiB;
  const Plan unequal = PlanOf("scheme=layer");
  EXPECT_OK(unequal.fit);
  EXPECT_THAT(unequal.arrangement.stage_layers, ElementsAre(13, 27));
}

TEST_F(PlannerTest, OnlyTheLastStageNeedsRoomForLogits) {
  const std::string flags = "scheme=layer ctx=4096 chunk=128";
  const size_t first = PlanOf(flags + " layer-split=25,15").dies[0].total_bytes;
  const size_t last = PlanOf(flags + " layer-split=24,16").dies[1].total_bytes;
  machine_.dies[0].free_bytes = first + kMiB;
  machine_.dies[1].free_bytes = last - kMiB;
  const Plan plan = PlanOf(flags);
  EXPECT_OK(plan.fit);
  EXPECT_THAT(plan.arrangement.stage_layers, ElementsAre(25, 15));
}

TEST_F(PlannerTest, AGroupIsCutUnevenlyOnlyIfItMustBe) {
  machine_.dies[1].free_bytes = 9000 * kMiB;
  EXPECT_TRUE(PlanOf("scheme=tp").arrangement.die_weights.empty());
  machine_.dies[1].free_bytes = 5500 * kMiB;
  const Plan plan = PlanOf("scheme=tp ctx=32768");
  EXPECT_OK(plan.fit);
  EXPECT_GT(plan.dies[0].weight_bytes, 2 * plan.dies[1].weight_bytes);
}

TEST_F(PlannerTest, StreamKeepsTheWeightsOnOneDieIfItCan) {
  EXPECT_EQ(PlanOf("scheme=stream").arrangement.stage_layers.size(), 2);
  machine_.dies[0].free_bytes = 24000 * kMiB;
  const Plan plan = PlanOf("stream-share=0.25");
  EXPECT_THAT(plan.choices, Contains("--scheme stream (--stream-share was given)"));
  ASSERT_EQ(plan.dies.size(), 2);
  EXPECT_EQ(plan.dies[1].weight_bytes + plan.dies[1].cache_bytes, 0);
  EXPECT_EQ(plan.arrangement.streaming->share, 0.25);
  EXPECT_EQ(plan.arrangement.streaming->min_bytes, 0);
  EXPECT_EQ(plan.bytes_per_token, PlanOf("scheme=single").bytes_per_token);
  // A quarter of the bytes cross the link, at 10 GB/s.
  EXPECT_GT(plan.predicted_ms, 0.24 * static_cast<double>(plan.bytes_per_token) / 10e6);
}

TEST_F(PlannerTest, CountsTheBytesThatCrossTheLink) {
  // A sixteenth of the head's 248,320 rows, of 880 bytes each.
  const Plan head_only = PlanOf("scheme=stream");
  EXPECT_EQ(std::pair(head_only.handoffs_per_token, head_only.remote_bytes_per_token),
            std::pair(1, size_t{248320} / 16 * 880));
  EXPECT_EQ(PlanOf("scheme=tp").remote_bytes_per_token, 0);
  EXPECT_EQ(PlanOf("stream-share=0").handoffs_per_token, 0);
  const Plan all = PlanOf("stream-share=1");
  EXPECT_EQ(all.remote_bytes_per_token, all.bytes_per_token);
  EXPECT_EQ(all.handoffs_per_token, 40 * 5 + 1);  // In, out, the router, the experts' up and down.
  // This is less than a cut of an expert's 512 rows.
  const Plan sliver = PlanOf("stream-share=0.01");
  EXPECT_EQ(sliver.handoffs_per_token, all.handoffs_per_token);
  EXPECT_LT(sliver.remote_bytes_per_token, all.bytes_per_token / 40);
}

TEST_F(PlannerTest, AttentionGrowsWithTheDepthAsOnAnH100) {
  UseDies(1);
  machine_ = ProfileMachine({"", "H100", 81000, 132, 4, 1.98, 0.8 * 3352, 157, 2048, true}, devices_);
  const Plan plan = PlanOf("");
  const Speed shallow = PredictAtDepth(FullSize(), machine_, plan, 0);
  const Speed deep = PredictAtDepth(FullSize(), machine_, plan, 32768);
  EXPECT_EQ(shallow.token_ms, plan.predicted_ms);
  EXPECT_EQ(shallow.prefill_tokens_per_s, plan.predicted_prefill_tokens_per_s);
  std::printf("32,768 tokens add %.3f ms\n", deep.token_ms - shallow.token_ms);
  EXPECT_NEAR(deep.token_ms - shallow.token_ms, 1.504 - 1.197, 0.06);  // From docs/performance.md.
  EXPECT_LT(deep.prefill_tokens_per_s, shallow.prefill_tokens_per_s);
}

TEST_F(PlannerTest, AutoTakesOneOfTheGpusOnOfferIfThatIsFastest) {
  machine_.on_offer = true;
  const ModelSpec tiny = DescribeModel(TinyModel("llama").Build()).value();
  ASSERT_OK_AND_ASSIGN(const Plan plan, Try("", tiny));
  EXPECT_EQ(plan.config.scheme, Scheme::kSingle);
  EXPECT_EQ(ToString(plan.config.dies), "cuda:0");
  EXPECT_EQ(plan.dies.size(), 1);
  for (const char* flags : {"comm=nccl", "scheme=tp", "layer-split=1,1", "tp-size=2", "stream-share=0.5"})
    EXPECT_EQ(Try(flags, tiny)->dies.size(), 2) << flags;

  EXPECT_THAT(PlanOf("").choices[0], AllOf(HasSubstr("--scheme tp"), HasSubstr("single does not fit")));
  for (DieInfo& die : machine_.dies) die.free_bytes = 24000 * kMiB;
  EXPECT_EQ(PlanOf("").config.scheme, Scheme::kTp);
}

TEST_F(PlannerTest, PlansThreeAndSixteenDies) {
  UseDies(3);
  const Plan three = PlanOf("scheme=tp");
  EXPECT_OK(three.fit);
  EXPECT_EQ(std::pair(three.config.tp_size, three.barriers_per_token), std::pair(3, 80));
  EXPECT_EQ(PlanOf("scheme=layer").barriers_per_token, 2);

  UseDies(16);
  const Plan pairs = PlanOf("scheme=tp die-memory=1800MiB");
  EXPECT_OK(pairs.fit);
  EXPECT_EQ(pairs.dies.size(), 16);
  EXPECT_EQ(pairs.config.layer_split.size(), 8);
  EXPECT_EQ(pairs.barriers_per_token, 80 + 7);
  EXPECT_EQ(PlanOf("tp-size=8").barriers_per_token, 80 + 1);
  ASSERT_OK_AND_ASSIGN(const Plan few_layers, Try("scheme=layer", OddModels()[1]));
  EXPECT_EQ(few_layers.barriers_per_token, 15);
}

TEST_F(PlannerTest, ManagedMemoryPagesOnlyWhereTheCardCan) {
  EXPECT_THAT(ErrorOf(PlanOf("scheme=single memory=managed").fit), HasSubstr("This card cannot page"));
  EXPECT_OK(PlanOf("scheme=tp memory=managed").fit);

  for (DieInfo& die : machine_.dies) die.can_page = true;
  EXPECT_THAT(ErrorOf(PlanOf("scheme=single").fit), HasSubstr("--memory managed"));
  EXPECT_EQ(PlanOf("scheme=tp memory=managed").dies[0].paged_bytes, 0);
  const Plan paged = PlanOf("scheme=single memory=managed");
  EXPECT_OK(paged.fit);
  EXPECT_EQ(paged.dies[0].total_bytes, 11441 * kMiB);
  EXPECT_THAT(ErrorOf(PlanOf("scheme=single memory=managed ctx=32768 die-memory=600MiB").fit),
              AllOf(HasSubstr("largest context"), Not(HasSubstr("cannot page"))));

  machine_.dies[0].free_bytes = 24000 * kMiB;
  const Plan resident = PlanOf("scheme=single ctx=32768 draft=off");
  EXPECT_EQ(paged.config.draft, Draft::kOff);  // Its spare state would push more weights out.
  EXPECT_EQ(paged.dies[0].paged_bytes, resident.dies[0].total_bytes - 11441 * kMiB);
  EXPECT_GT(paged.predicted_ms, resident.predicted_ms + 20);  // The head alone: 218 MB at 10 GB/s.
}

TEST_F(PlannerTest, TransportsAndSchemesFollowPeerAccess) {
  EXPECT_THAT(PlanOf("").comms, ElementsAre(Comm::kPeer, Comm::kNccl, Comm::kCopy, Comm::kHost));
  EXPECT_THAT(PlanOf("graphs=whole").comms, ElementsAre(Comm::kPeer, Comm::kNccl, Comm::kHost));
  EXPECT_THAT(PlanOf("comm=copy").comms, ElementsAre(Comm::kCopy));
  EXPECT_THAT(PlanOf("scheme=single comm=copy").comms, ElementsAre());

  machine_.peer_access = absl::DataLossError("data was lost");
  EXPECT_THAT(PlanOf("").comms, ElementsAre(Comm::kHost));
  EXPECT_THAT(PlanOf("").choices, Not(Contains(HasSubstr("stream"))));
  EXPECT_THAT(PlanOf("comm=nccl").comms, ElementsAre(Comm::kNccl));
  EXPECT_THAT(ErrorOf(Try("scheme=stream")),
              AllOf(HasSubstr("stream needs peer"), HasSubstr("data was lost")));
  EXPECT_THAT(ErrorOf(Try("comm=peer")), AllOf(HasSubstr("data was lost"), HasSubstr("--comm host")));
}

TEST_F(PlannerTest, TheHostPathByHandAvoidsPeerAccessUnlessStreamIsAskedFor) {
  EXPECT_TRUE(AvoidsPeerAccess(ConfigOf("dies=cuda:0,1 comm=host")));
  EXPECT_THAT(PlanOf("comm=host").choices, Not(Contains(HasSubstr("stream"))));
  for (const std::string flags : {"comm=auto", "comm=host scheme=stream", "comm=host stream-share=0.1"}) {
    EXPECT_FALSE(AvoidsPeerAccess(ConfigOf("dies=cuda:0,1 " + flags))) << flags;
  }
  EXPECT_EQ(PlanOf("comm=host scheme=stream").config.scheme, Scheme::kStream);
}

TEST_F(PlannerTest, AQuantisedCacheNeedsWholeBlocks) {
  EXPECT_THAT(ErrorOf(Try("kv=q8_0", OddModels()[1])), HasSubstr("multiple of 32, and this model's is 16"));
  const Plan plan = PlanOf("kv=q8_0 ctx=1001");
  EXPECT_EQ(plan.config.context, 1001);
  EXPECT_EQ(plan.dies[0].cache_bytes, PlanOf("kv=q8_0 ctx=1008").dies[0].cache_bytes);
}

TEST_F(PlannerTest, SequencesOnAutoAreFourOrAsManyAsSpareMemoryHolds) {
  const auto plan_with = [&](int sequences, size_t die_memory) {
    RunConfig config = ConfigOf("dies=cuda:0,1 scheme=tp");
    config.sequences = sequences;
    config.die_memory = die_memory;
    ModelSpec spec = FullSize();
    spec.context = 32768;
    return MakePlan(spec, config, machine_).value();
  };
  const auto needed = [&](int sequences) {
    const Plan plan = plan_with(sequences, 0);
    return std::max(plan.dies[0].total_bytes, plan.dies[1].total_bytes);
  };
  EXPECT_EQ(plan_with(0, 0).config.sequences, 4);
  const Plan two = plan_with(0, needed(2));
  EXPECT_EQ(std::pair(two.config.sequences, two.config.context), std::pair(2, 32768));
  EXPECT_THAT(two.choices, Contains(AllOf(HasSubstr("--parallel 2"), HasSubstr("--ctx"))));
  const size_t tight = needed(1) - 200 * kMiB;
  const Plan one = plan_with(0, tight);
  EXPECT_EQ(std::pair(one.config.sequences, one.config.context),
            std::pair(1, plan_with(1, tight).config.context));
  EXPECT_LT(one.config.context, 32768);
}

TEST_F(PlannerTest, AKernelTakesTheLongerOfItsBytesAndItsInstructions) {
  const auto plan_with = [&](double gb_per_s, double gigahertz, double launch_us) {
    for (DieInfo& die : machine_.dies) {
      die.free_bytes = 24000 * kMiB;
      die.read_gb_per_s = gb_per_s;
      die.gigahertz = gigahertz;
      die.launch_us = launch_us;
    }
    return PlanOf("scheme=single");
  };
  const Plan launches = plan_with(1e15, 1e15, 5);
  EXPECT_EQ(launches.kernels_per_token, 30 * 6 + 10 * 8 + 4);
  EXPECT_NEAR(launches.predicted_ms, launches.kernels_per_token * 0.005, 1e-6);

  const double reads = plan_with(150, 1e15, 0).predicted_ms;
  const double state = 30.0 * 2 * 32 * 128 * 128 * sizeof(float);
  const double least = (static_cast<double>(launches.bytes_per_token) + state) / 150e6;
  EXPECT_THAT(reads, AllOf(testing::Gt(least), testing::Lt(1.03 * least)));

  // The quantised weights of a token, at 2.6 instructions each, in warps of 32.
  const double issue = plan_with(1e15, 0.745, 0).predicted_ms;
  const double loops = 2.92e9 * 2.6 / 32 / (13 * 4 * 745e3);
  EXPECT_THAT(issue, AllOf(testing::Gt(loops), testing::Lt(1.4 * loops)));
  EXPECT_THAT(plan_with(150, 0.745, 0).predicted_ms,
              AllOf(testing::Ge(std::max(reads, issue)), testing::Lt(reads + issue)));
}

TEST_F(PlannerTest, TheK80IsPredictedToMeetItsGoals) {
  const Plan plan = PlanOf("scheme=tp");
  EXPECT_LE(plan.predicted_ms, 8);
  EXPECT_GE(plan.predicted_prefill_tokens_per_s, 400);
}

TEST_F(PlannerTest, PredictsExchanges) {
  machine_.dies[0].free_bytes = 24000 * kMiB;
  const Plan single = PlanOf("scheme=single");
  // One message more: a launch, a barrier, and 8 KB at 10 GB/s.
  const Plan layer = PlanOf("scheme=layer layer-split=1,1");
  EXPECT_NEAR(layer.predicted_ms - single.predicted_ms, 0.005 + 0.010 + 8192 / 10e6, 1e-9);
  // Four chunks pass two stages in five turns.
  EXPECT_NEAR(layer.predicted_prefill_tokens_per_s / single.predicted_prefill_tokens_per_s, 8 / 5.0, 0.01);
  EXPECT_NEAR(PlanOf("scheme=tp comm=copy").predicted_ms - PlanOf("scheme=tp").predicted_ms,
              80 * (0.0206 - 0.002), 1e-9);
}

TEST_F(PlannerTest, AutoTakesTheFastestSchemeThatFits) {
  const Plan plan = PlanOf("");
  EXPECT_EQ(plan.config.scheme, Scheme::kTp);
  EXPECT_THAT(
      plan.choices[0],
      testing::MatchesRegex(R"(--scheme tp \(predicted per token: tp .* ms, layer .* ms, stream .* ms\))"));

  // Barriers cost a tiny model more than halving its reads gains.
  ASSERT_OK_AND_ASSIGN(const Plan tiny, Try("", OddModels()[1]));
  EXPECT_EQ(tiny.config.scheme, Scheme::kLayer);
  EXPECT_EQ(tiny.dies.size(), 2);
  EXPECT_THAT(tiny.choices[0],
              AllOf(HasSubstr("stream would leave a die idle"), HasSubstr("--scheme single")));

  // Three ranks hold three copies of the routers, and of some KV heads.
  UseDies(3);
  size_t enough = 0;
  for (const DiePlan& die : PlanOf("scheme=layer ctx=500000").dies)
    enough = std::max(enough, die.total_bytes);
  const Plan tight = PlanOf(absl::StrCat("ctx=500000 die-memory=", enough, "B"));
  EXPECT_EQ(tight.config.scheme, Scheme::kLayer);
  EXPECT_THAT(tight.choices[0], HasSubstr("tp does not fit"));
}

TEST_F(PlannerTest, PrefillDecidesWhereDecodeIsAboutEqual) {
  // Over a link that is just fast enough, stream wins in decode; but its prefill runs on one die.
  for (DieInfo& die : machine_.dies) die.read_gb_per_s = 1e-3;
  TinyModel model("qwen3moe");
  model.experts = model.expert_ffn = 64;
  const ModelSpec spec = DescribeModel(model.Build()).value();
  double& link = machine_.measured.remote_gb_per_s.emplace(1e-4);
  while (Try("scheme=stream", spec)->predicted_ms >= Try("scheme=tp", spec)->predicted_ms) {
    link *= 1.02;
    ASSERT_LT(link, 1e-2);
  }
  ASSERT_OK_AND_ASSIGN(const Plan plan, Try("", spec));
  EXPECT_EQ(plan.config.scheme, Scheme::kTp);
  EXPECT_THAT(plan.choices[0], HasSubstr("faster on prompts"));
}

TEST(CostTest, HelperAndOwnerFinishTogether) {
  const Streaming k80 = StreamingFor(150, 10, DieKind::kCuda, Comm::kPeer);
  EXPECT_DOUBLE_EQ(k80.share / 10, (1 - k80.share) / 150);
  EXPECT_NEAR(static_cast<double>(k80.min_bytes), 40e-6 * 150e9 * 16, 1);
  EXPECT_GT(StreamingFor(150, 10, DieKind::kCuda, Comm::kCopy).min_bytes, k80.min_bytes);
  for (const double broken : {0.0, -1.0, std::nan(""), HUGE_VAL}) {
    EXPECT_EQ(StreamingFor(150, broken, DieKind::kCuda, Comm::kPeer).share, 0) << broken;
    EXPECT_EQ(StreamingFor(broken, 10, DieKind::kCuda, Comm::kPeer).share, 0) << broken;
  }
}

}  // namespace
}  // namespace tandem
