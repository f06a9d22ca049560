// What the engine records, and what it says of a die that stalls.
#include <chrono>
#include <cmath>

#include "absl/strings/str_format.h"
#include "tests/runtime/delay.h"
#include "tests/runtime/engine_variants.h"

namespace tandem {
namespace {

using std::chrono::milliseconds;
using testing::AllOf;
using testing::HasSubstr;

double Parts(const DieTrace& die) { return die.compute_ms + die.transfer_ms + die.wait_ms; }
const OpCost& CostOf(const DieTrace& die, OpKind kind) { return die.by_kind[static_cast<int>(kind)]; }

// The usual ones, and under `tp` on two GPU dies each way of waiting, in and out of graphs.
bool IsTraced(const Variant& variant) {
  const RunConfig& config = variant.config;
  if (IsUsual(variant)) return true;
  if (variant.gpus == 0 || config.scheme != Scheme::kTp) return false;
  if (config.comm == Comm::kCopy) return config.graphs == Graphs::kFragments;
  return (config.comm == Comm::kPeer || config.comm == Comm::kNccl) && config.graphs != Graphs::kFragments;
}

void ExpectSound(const StepTrace& trace) {
  for (const DieTrace& die : trace.dies) {
    EXPECT_LE(Parts(die), trace.ms);
    EXPECT_NEAR(Parts(die), Parts(trace.dies[0]), 1e-6);
    OpCost all;
    for (const OpCost& cost : die.by_kind) all += cost;
    EXPECT_NEAR(all.ms, Parts(die), 1e-6);
    double now = 0;
    for (const TraceSpan& span : die.spans) {
      ASSERT_TRUE(span.begin_ms >= now && span.end_ms > span.begin_ms) << ToString(span.kind);
      now = span.end_ms;
    }
    EXPECT_NEAR(now, Parts(die), 0.04);  // A tick of the coarsest clock.
  }
}

class RecordingTest : public VariantTest {};
INSTANTIATE_TEST_SUITE_P(All, RecordingTest, testing::ValuesIn(SupportedVariants(IsTraced)),
                         testing::PrintToStringParamName());

TEST_P(RecordingTest, CountsEveryOpAndChangesNoBit) {
  const EngineCase& test = EngineCaseNamed("qwen35moe_many_experts");  // The delta rule, then attention.
  Transcript want;
  {
    CREATE_OR_GIVE_UP(engine, test);
    ASSERT_OK_AND_ASSIGN(want, Transcribe(engine, /*prefill=*/true));
    EXPECT_TRUE(engine.trace().dies.empty());
    EXPECT_FALSE(engine.info().dies[0].memory_gb_per_s.has_value());
  }
  CREATE_OR_GIVE_UP(engine, test, {}, {}, Recording::kFine);
  ASSERT_EQ(Difference(engine, /*prefill=*/true, want), "");
  for (const DieUsage& die : engine.info().dies) {
    EXPECT_GT(die.memory_gb_per_s.value_or(0), 0);
    EXPECT_EQ(die.pci_address.empty(), GetParam().gpus == 0);
  }

  const StepTrace step = engine.trace();
  ASSERT_EQ(step.dies.size(), GetParam().dies());
  ExpectSound(step);
  size_t bytes = 0;
  for (const DieTrace& die : step.dies) {
    for (const OpCost& cost : die.by_kind) bytes += cost.weight_bytes;
    EXPECT_EQ(die.barriers > 0, GetParam().dies() > 1);
  }
  EXPECT_EQ(bytes, engine.info().bytes_per_token);
  for (const OpKind kind : {OpKind::kDeltaIn, OpKind::kDelta, OpKind::kDeltaOut}) {
    EXPECT_EQ(CostOf(step.dies[0], kind).count, 1) << ToString(kind);
  }
  if (GetParam().dies() == 2 && scheme() == Scheme::kTp) {
    EXPECT_EQ(step.dies[1].barriers, 4);
  }

  ASSERT_OK(engine.Decode({{0, 1}, {1, 2}}, 1));
  ExpectSound(engine.trace());
  engine.Truncate(0, 0);
  ASSERT_OK(engine.Prefill(0, RandomTokens(2 * test.chunk + 1, 256, 1), 1));
  const StepTrace& prompt = engine.trace();
  ExpectSound(prompt);
  EXPECT_TRUE(prompt.prefill);
  EXPECT_EQ(prompt.rows, 2 * test.chunk + 1);
  EXPECT_EQ(CostOf(prompt.dies[0], OpKind::kDelta).count, 3);
}

class LateDieTest : public VariantTest {
 protected:
  static const EngineCase& Case() { return EngineCaseNamed("qwen3_five_heads"); }

  // Each die gets layers of its own.
  static Flags TwoStages() { return scheme() == Scheme::kTp ? Flags() : Flags{{"layer-split", "2,1"}}; }
};
INSTANTIATE_TEST_SUITE_P(All, LateDieTest, testing::ValuesIn(SupportedVariants([](const Variant& variant) {
                           return IsTraced(variant) && variant.dies() == 2;
                         })),
                         testing::PrintToStringParamName());

// On a busy machine threads wake late, which CPU dies all book as waiting; and a die may be held up
// elsewhere, so one undisturbed step is looked for.
TEST_P(LateDieTest, AKnownDelayIsTheOtherDiesWaiting) {
  constexpr int kDelayMs = 40;
  constexpr double kToleranceMs = 0.1 * kDelayMs;
  const bool gpu = GetParam().gpus > 0;
  for (const int late : {0, 1}) {
    Delay delay(late, 0);
    CREATE_OR_GIVE_UP(engine, Case(), TwoStages(), delay.hooks(), Recording::kOn);
    delay.Set(milliseconds(kDelayMs));
    for (const bool prefill : {false, true}) {
      if (prefill && scheme() == Scheme::kStream) continue;  // It is then the same as `layer`.
      std::string seen;
      bool found = false;
      for (int attempt = 0; attempt < 200 && !found; ++attempt) {
        engine.Truncate(0, 0);
        ASSERT_OK(prefill ? engine.Prefill(0, {1, 2}, 1).status() : engine.Decode({{0, 1}}, 1).status());
        const StepTrace& trace = engine.trace();
        ExpectSound(trace);
        const DieTrace& slow = trace.dies[late];
        const DieTrace& other = trace.dies[1 - late];
        // Under `stream` the delay follows a receive, so the late die books it as part of that.
        const bool in_exchange = scheme() == Scheme::kStream;
        const double shared_wait_ms = in_exchange ? Parts(slow) - delay.ms() : slow.wait_ms;
        found = std::abs(other.wait_ms - (gpu ? 0 : shared_wait_ms) - delay.ms()) < kToleranceMs &&
                (in_exchange ? slow.barrier_ms >= delay.ms() - kToleranceMs
                             : std::abs(slow.compute_ms - delay.ms()) < kToleranceMs) &&
                other.transfer_ms < kToleranceMs && (!gpu || Parts(other) >= 0.9 * trace.ms);
        seen = absl::StrFormat(
            "of %.2f ms, die %d computed %.2f and waited %.2f; the other waited %.2f and transferred %.2f",
            trace.ms, late, slow.compute_ms, slow.wait_ms, other.wait_ms, other.transfer_ms);
      }
      ASSERT_TRUE(found) << (prefill ? "prefill: " : "decode: ") << seen;
    }
  }
}

TEST_P(LateDieTest, AStallNamesTheDieTheLayerAndTheBarrier) {
  const bool gpu = GetParam().gpus > 0;
  const milliseconds stall(gpu ? 4000 : 2000);
  const int late = scheme() == Scheme::kTp ? 1 : 0;
  Flags flags = TwoStages();
  flags["timeout"] = gpu ? "2" : "1";
  Delay delay(late, 1);
  CREATE_OR_GIVE_UP(engine, Case(), flags, delay.hooks());
  delay.Set(stall);
  const auto start = std::chrono::steady_clock::now();
  const absl::Status status = engine.Decode({{0, 1}}, 1).status();
  if (gpu) {  // A CPU die's thread must come back first.
    EXPECT_LT(std::chrono::steady_clock::now() - start, stall);
  }
  const char* where = "(a message of layer 1)";
  if (scheme() == Scheme::kTp) where = "barrier 2 (a sum of layer 1)";
  if (scheme() == Scheme::kLayer) where = "barrier 0 (a message of layer 2)";
  EXPECT_TRUE(absl::IsDeadlineExceeded(status));
  EXPECT_THAT(ErrorOf(status),
              AllOf(testing::StartsWith(engine.info().dies[late].die.name + " did not reach barrier"),
                    HasSubstr(where), HasSubstr("--timeout")));
  EXPECT_EQ(engine.failure(), status);
  EXPECT_EQ(engine.Prefill(1, {1}, 1).status(), status);
}

// The last chunk's message is too large to be left for the second stage, which is still in the first.
TEST_P(LateDieTest, AShortChunkWaitsAsLongAsTheOneAheadMayTake) {
  if (scheme() != Scheme::kLayer) return;
  Delay delay(1, 0);
  Flags flags = {{"layer-split", "2,1"}, {"timeout", "0.5"}, {"ctx", "2200"}, {"chunk", "2048"}};
  if (GetParam().gpus == 0) flags["comm"] = "host";
  Hooks hooks = delay.hooks();
  hooks.before_op = [&](int die, const Op& op, const Step& step) {
    if (step.rows == 2048) delay.hooks().before_op(die, op, step);
  };
  CREATE_OR_GIVE_UP(engine, Case(), flags, hooks);
  delay.Set(milliseconds(2000));
  EXPECT_OK(engine.Prefill(0, RandomTokens(2048 + 128, 256, 1), 1).status());
}

// The only die, or the last stage. CPU dies have a watchdog for this.
class LoneDieTest : public VariantTest {};
INSTANTIATE_TEST_SUITE_P(All, LoneDieTest, testing::ValuesIn(SupportedVariants([](const Variant& variant) {
                           const Scheme scheme = variant.config.scheme;
                           return IsUsual(variant) && variant.gpus > 0 &&
                                  (scheme == Scheme::kSingle || scheme == Scheme::kLayer);
                         })),
                         testing::PrintToStringParamName());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(LoneDieTest);

TEST_P(LoneDieTest, AStallWithNoneWaitingNamesTheDieAndTheLayer) {
  const bool staged = scheme() == Scheme::kLayer;
  const int late = staged ? 1 : 0;
  Flags flags = {{"timeout", "1"}};
  if (staged) flags["layer-split"] = "1,2";
  for (const bool prefill : {false, true}) {
    Delay delay(late, staged ? 1 : 2);
    CREATE_OR_GIVE_UP(engine, EngineCaseNamed("qwen3_five_heads"), flags, delay.hooks());
    ASSERT_OK(engine.Decode({{0, 1}}, 1));  // Its marks must not be taken for the next pass's.
    delay.Set(milliseconds(3000));
    const absl::Status status =
        prefill ? engine.Prefill(0, {1, 2}, 1).status() : engine.Decode({{0, 1}}, 1).status();
    EXPECT_TRUE(absl::IsDeadlineExceeded(status));
    EXPECT_THAT(ErrorOf(status),
                testing::StartsWith(engine.info().dies[late].die.name + " did not get past layer 2"));
  }
}

}  // namespace
}  // namespace tandem
