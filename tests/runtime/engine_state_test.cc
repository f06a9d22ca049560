// Saving, restoring and copying sequences, and prompts that are left half way.
#include <random>

#include "tests/runtime/engine_variants.h"
#include "tests/support/status_matchers.h"

namespace tandem {
namespace {

class StateTest : public VariantTest {
 protected:
  // The logits after a few more tokens.
  static std::vector<float> Continue(Engine& engine, int sequence) {
    EXPECT_OK(engine.Prefill(sequence, {7, 8, 9}, 1));
    const auto next = engine.Decode({{sequence, 10}}, Engine::kAllLogits);
    EXPECT_OK(next);
    return next.ok() ? next->front().logits : std::vector<float>();
  }
};
INSTANTIATE_TEST_SUITE_P(All, StateTest, testing::ValuesIn(SupportedVariants(IsUsual)),
                         testing::PrintToStringParamName());

TEST_P(StateTest, ARestoredOrCopiedSequenceGoesOnWithTheSameBits) {
  for (const auto& [name, kv] :
       {std::pair("qwen35moe_many_experts", "f16"), std::pair("qwen35moe_many_experts", "q8_0"),
        std::pair("qwen3_five_heads", "f32")}) {
    SCOPED_TRACE(kv);
    const EngineCase& test = EngineCaseNamed(name);
    CREATE_OR_GIVE_UP(engine, test, {{"kv", kv}});
    ASSERT_EQ(engine.info().rewindable, !test.model.hybrid());
    constexpr int kLength = 18;
    ASSERT_OK(engine.Prefill(1, RandomTokens(kLength, 256, 1), 1));
    ASSERT_OK(engine.Prefill(2, RandomTokens(30, 256, 2), 1));
    Snapshot snapshot;
    ASSERT_OK(engine.Save(1, snapshot));
    const std::vector<float> want = Continue(engine, 1);

    engine.Truncate(1, 0);
    ASSERT_OK(engine.Restore(1, snapshot));
    EXPECT_EQ(engine.Length(1), kLength);
    EXPECT_EQ(Continue(engine, 1), want);

    EXPECT_TRUE(absl::IsFailedPrecondition(engine.Restore(2, snapshot)));
    EXPECT_TRUE(absl::IsOutOfRange(engine.CopyPrefix(1, 2, 30)));
    EXPECT_EQ(engine.Length(2), 30);
    ASSERT_OK(engine.CopyPrefix(1, 2, kLength));
    EXPECT_EQ(engine.Length(2), engine.info().rewindable ? kLength : 0);
    ASSERT_OK(engine.Restore(2, snapshot));
    EXPECT_EQ(Continue(engine, 2), want);

    engine.Truncate(1, 0);
    ASSERT_OK(engine.Decode({{1, snapshot.tokens[0]}}, 1));
    EXPECT_TRUE(absl::IsFailedPrecondition(engine.Restore(1, snapshot)));
    EXPECT_TRUE(absl::IsInvalidArgument(engine.Restore(2, Snapshot())));
    EXPECT_OK(engine.failure());
  }
}

TEST_P(StateTest, APromptCancelledAtAnyChunkLeavesNoTrace) {
  const EngineCase& test = EngineCaseNamed("qwen35moe_many_experts");
  CREATE_OR_GIVE_UP(engine, test, {{"chunk", "4"}});
  const std::vector<Token> prompt = RandomTokens(19, 256, 1);
  ASSERT_OK(engine.Prefill(0, prompt, 1));
  const std::vector<float> want = Continue(engine, 0);
  for (const int chunks : {3, 1, 4, 2}) {
    engine.Truncate(0, 0);
    int asked = 0;
    ASSERT_OK_AND_ASSIGN(const int taken, engine.Feed(0, prompt, [&] { return ++asked < chunks; }));
    ASSERT_EQ(taken, 4 * chunks);
    ASSERT_EQ(engine.Length(0), taken);
    const int kept = chunks % 2 == 0 ? taken : engine.Truncate(0, 0);  // It is resumed, or begun again.
    ASSERT_OK(engine.Feed(0, absl::MakeSpan(prompt).subspan(kept), [] { return true; }));
    EXPECT_EQ(Continue(engine, 0), want) << chunks;
  }
}

TEST_P(StateTest, OneRowOfABatchCanHaveAllLogits) {
  CREATE_OR_GIVE_UP(engine, EngineCaseNamed("qwen3_five_heads"));
  ASSERT_OK_AND_ASSIGN(const auto mixed, engine.Decode({{0, 5}, {1, 6, /*all_logits=*/true}}, 2));
  for (const int sequence : {0, 1}) engine.Truncate(sequence, 0);
  ASSERT_OK_AND_ASSIGN(const auto all, engine.Decode({{0, 5}, {1, 6}}, Engine::kAllLogits));
  EXPECT_EQ(mixed[1].logits, all[1].logits);
  ASSERT_EQ(mixed[0].candidates.size(), 2);
  EXPECT_EQ(mixed[0].candidates[0].logit, all[0].logits[mixed[0].candidates[0].token]);
}

}  // namespace
}  // namespace tandem
