// Routed experts in host memory: what the engine computes and records with them.
#include <atomic>

#include "runtime/plan/host_lowering.h"
#include "tests/runtime/engine_variants.h"
#include "tests/support/status_matchers.h"

namespace tandem {
namespace {

// Its chunk is long enough for the dies to fetch the weights.
const EngineCase& LongChunks() { return EngineCaseNamed("qwen35moe_triple_value_heads"); }

// For which a die fetches from 65 rows on, on any machine.
Hooks SlowHost() {
  Hooks hooks;
  hooks.host_thread_speed = 1e-9;
  return hooks;
}

class HostExpertsTest : public VariantTest {};
INSTANTIATE_TEST_SUITE_P(All, HostExpertsTest,
                         testing::ValuesIn(SupportedVariants([](const Variant& variant) {
                           const RunConfig& config = variant.config;
                           return IsUsual(variant) ||
                                  (variant.gpus > 0 && config.scheme == Scheme::kTp &&
                                   config.graphs ==
                                       (config.comm == Comm::kNccl ? Graphs::kWhole : Graphs::kFragments) &&
                                   (config.comm == Comm::kNccl || config.comm == Comm::kCopy));
                         })),
                         testing::PrintToStringParamName());

TEST_P(HostExpertsTest, SomeOrAllLayersMatchTheReference) {
  CheckCases(EngineCases([](const EngineCase& test) { return test.model.has_experts(); }),
             {{"host-experts", "2"}}, SlowHost());
}

TEST_P(HostExpertsTest, FastMathAndDraftsMatchTheReference) {
  CheckCases({&LongChunks()}, {{"host-experts", "3"}, {"math", "fast"}, {"draft", "mtp"}}, SlowHost());
}

TEST_P(HostExpertsTest, OnlyALongStepHasTheDiesComputeThem) {
  std::atomic<int> routed = 0;  // Channels of one expert, over all layers and dies.
  std::atomic<int> results = 0;
  Hooks hooks = SlowHost();
  hooks.before_op = [&](int /*die*/, const Op& op, const Step& /*step*/) {
    if (const auto* up = std::get_if<ExpertsUpOp>(&op)) routed += up->gate.rows;
    if (HostLayerOf(op) != kAbsent && std::holds_alternative<SendOp>(op)) ++results;
  };
  CREATE_OR_GIVE_UP(whole, LongChunks());
  CREATE_OR_GIVE_UP(engine, LongChunks(), {{"host-experts", "3"}}, hooks);
  EXPECT_LT(engine.info().dies[0].weight_bytes, whole.info().dies[0].weight_bytes);
  for (const int rows : {20, 64, 65, 70}) {
    routed = results = 0;
    engine.Truncate(0, 0);
    ASSERT_OK(engine.Prefill(0, RandomTokens(rows, 256, 1), 1).status());
    EXPECT_EQ(routed, rows > 64 ? 3 * LongChunks().model.expert_ffn : 0) << rows;
    EXPECT_EQ(results > 0, rows <= 64) << rows;
  }
}

TEST_P(HostExpertsTest, TheHostIsALaneOfTheTrace) {
  const auto cost = [](const DieTrace& lane, OpKind kind) { return lane.by_kind[static_cast<int>(kind)]; };
  CREATE_OR_GIVE_UP(whole, LongChunks(), {}, {}, Recording::kOn);
  CREATE_OR_GIVE_UP(engine, LongChunks(), {{"host-experts", "2"}}, SlowHost(), Recording::kOn);
  for (const int rows : {70, 9, 1}) {
    for (Engine* one : {&whole, &engine}) ASSERT_OK(one->Prefill(0, RandomTokens(rows, 256, 1), 1).status());
    EXPECT_FALSE(whole.trace().host.has_value());
    const StepTrace& trace = engine.trace();
    ASSERT_EQ(trace.lanes(), GetParam().dies() + 1);
    const DieTrace& host = *trace.host;
    const DieTrace& die = trace.dies[0];
    EXPECT_NEAR(host.compute_ms + host.wait_ms, die.compute_ms + die.transfer_ms + die.wait_ms, 1e-6);
    EXPECT_EQ(host.compute_ms > 0, rows < 70);
    double waited_ms = 0;
    for (const DieTrace& one : trace.dies) waited_ms += cost(one, OpKind::kFromHost).ms;
    EXPECT_GT(waited_ms, 0);
  }
  // What the host reads of a token, the dies do not.
  const DieTrace& host = *engine.trace().host;
  EXPECT_EQ(cost(host, OpKind::kExpertsUp).weight_bytes + cost(host, OpKind::kExpertsDown).weight_bytes,
            whole.info().bytes_per_token - engine.info().bytes_per_token);
}

}  // namespace
}  // namespace tandem
