// Windowed layers in rings, against the reference, over texts that go round a ring more than twice.
#include <algorithm>
#include <cmath>

#include "runtime/engine_internals.h"
#include "runtime/store/sequence_store.h"
#include "tests/runtime/engine_variants.h"
#include "tests/runtime/scheduler_client.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace tandem {
namespace {

const EngineCase& WindowedCase() { return EngineCaseNamed("gemma4_shared_windows"); }

class WindowTest : public VariantTest {
 protected:
  static constexpr double kTolerance = 2e-4;

  struct Text {
    std::vector<Token> tokens;
    std::vector<std::vector<double>> logits;
  };

  // The two part after 300 tokens.
  static const Text& TextOf(int index) {
    static const std::vector<Text> texts = [] {
      const EngineCase& test = WindowedCase();
      const std::vector<Token> first = RandomTokens(test.tokens, 256, 1);
      const std::vector<Token> second = Joined(First(first, 300), RandomTokens(test.tokens - 300, 256, 2));
      return std::vector<Text>{{first, ReferenceLogits(CheckpointOf(test), first)},
                               {second, ReferenceLogits(CheckpointOf(test), second)}};
    }();
    return texts.at(index);
  }

  static double Error(const std::vector<float>& logits, const Text& text, int position) {
    double error = 0;
    for (size_t i = 0; i < text.logits.at(position).size(); ++i)
      error = std::max(error, std::abs(logits.at(i) - text.logits[position][i]));
    return error;
  }

  // Brings the sequence up to `end` tokens of the text, and returns the largest error of any row.
  static double ErrorUpTo(Engine& engine, int sequence, const Text& text, int end) {
    int position = engine.Length(sequence);
    double error = 0;
    EXPECT_OK(
        engine.PrefillAll(sequence, absl::MakeSpan(text.tokens).subspan(position, end - position),
                          [&](absl::Span<const float> logits) {
                            error = std::max(error, Error({logits.begin(), logits.end()}, text, position++));
                            return absl::OkStatus();
                          }));
    EXPECT_EQ(position, end);
    return error;
  }
};
INSTANTIATE_TEST_SUITE_P(All, WindowTest, testing::ValuesIn(SupportedVariants(IsUsual)),
                         testing::PrintToStringParamName());

TEST_P(WindowTest, OnlyTheGlobalLayersCachesGrowWithTheContext) {
  EngineCase test = WindowedCase();
  const TinyModel& m = test.model;
  const size_t layer_page_bytes = sizeof(float) * 2 * m.kv_heads * m.head_dim * kPageTokens;
  // Of the three layers that make keys, the first and the last have the window.
  for (const int pages : {10, 20}) {
    test.tokens = pages * kPageTokens;
    CREATE_OR_GIVE_UP(
        engine, test,
        scheme() == Scheme::kLayer || GetParam().dies() == 4 ? Flags{{"layer-split", "1,0"}} : Flags());
    size_t bytes = 0;
    for (const DieUsage& die : engine.info().dies) bytes += die.cache_bytes;
    EXPECT_EQ(bytes, (test.sequences * (pages + 2 * 3) + 1) * layer_page_bytes);
  }
}

// One sequence is a ring's length ahead of the other, so that they use the same places of their rings.
TEST_P(WindowTest, BatchesWithWrongDraftsMatchReference) {
  const EngineCase& test = WindowedCase();
  CREATE_OR_GIVE_UP(engine, test, {{"draft", "lookup"}});
  ASSERT_EQ(engine.info().ring_pages, 3);
  EXPECT_LE(ErrorUpTo(engine, 0, TextOf(0), 150), kTolerance);
  EXPECT_LE(ErrorUpTo(engine, 1, TextOf(1), 150 + 3 * kPageTokens), kTolerance);
  constexpr int kRows = kMaxBatchRows / 2;
  for (int step = 0; engine.Length(1) + kRows <= test.tokens; ++step) {
    const int accepted = step % kRows;
    std::vector<Token> guesses[2];
    std::vector<Engine::Run> runs;
    for (const int sequence : {0, 1}) {
      const Token* next = &TextOf(sequence).tokens[engine.Length(sequence)];
      guesses[sequence].assign(next, next + 1 + accepted);
      guesses[sequence].resize(kRows, 300);
      runs.push_back({sequence, guesses[sequence], Engine::Predict::kAfterLast, Engine::kAllLogits});
      runs.back().drafts = kRows - 1;
    }
    std::vector<std::vector<float>> logits[2];
    ASSERT_OK(engine.Step(runs, [&](size_t run, const Prediction& prediction) {
      logits[run].push_back(prediction.logits);
      return absl::OkStatus();
    }));
    for (const int sequence : {0, 1}) {
      const int held = engine.Length(sequence);
      for (int row = 0; row <= accepted; ++row)
        ASSERT_LE(Error(logits[sequence].at(row), TextOf(sequence), held + row), kTolerance) << held + row;
      ASSERT_OK(engine.Accept(sequence, accepted));
      ASSERT_EQ(engine.Length(sequence), held + 1 + accepted);
    }
  }
}

TEST_P(WindowTest, TruncatingKeepsOnlyWhatTheRingStillHolds) {
  const EngineCase& test = WindowedCase();
  CREATE_OR_GIVE_UP(engine, test);
  EXPECT_LE(ErrorUpTo(engine, 2, TextOf(0), 300 + test.chunk), kTolerance);
  ASSERT_EQ(engine.Truncate(2, 300), 300);
  EXPECT_LE(ErrorUpTo(engine, 2, TextOf(1), test.tokens), kTolerance);
  EXPECT_EQ(engine.Truncate(2, 300), 0);
}

// The second text resumes in the other sequence, whose ring is empty, and the first then in a used one.
TEST_P(WindowTest, PromptsResumeFromWindowsOnTheHost) {
  EngineCase test = WindowedCase();
  test.sequences = 2;
  CREATE_OR_GIVE_UP(engine, test);
  SequenceStore& store = EngineInternals::StoreOf(engine);
  store.SetLimits(size_t{1} << 30, 2048);
  const auto ask = [&](const Text& text, int length, const std::vector<int>& snapshot_at) {
    const int sequence = store.Open({absl::MakeSpan(text.tokens).first(length), snapshot_at}).value().value();
    const int reused = engine.Length(sequence);
    while (engine.Length(sequence) < length)
      EXPECT_LE(ErrorUpTo(engine, sequence, text, std::min(length, store.NextSnapshot(sequence))),
                kTolerance);
    store.Close(sequence, /*finished=*/true);
    return reused;
  };
  EXPECT_EQ(ask(TextOf(0), 380, {50, 270, 290, 370}), 0);
  EXPECT_EQ(ask(TextOf(1), 450, {440}), 290);
  EXPECT_EQ(ask(TextOf(0), 375, {370}), 370);
  EXPECT_EQ(ask(TextOf(0), 450, {440}), 380);
  EXPECT_EQ(ask(TextOf(1), 280, {270}), 270);
  EXPECT_EQ(ask(TextOf(1), 60, {50}), 50);
}

// The pool holds less than the three replies need, and so one is preempted.
TEST_P(WindowTest, RepliesToOnePromptThatOutgrowThePoolEachEqualTheSameRequestAlone) {
  EngineCase test = WindowedCase();
  test.cache_tokens = 9 * kPageTokens;
  CREATE_OR_GIVE_UP(engine, test, {{"draft", "lookup"}});
  ASSERT_EQ(engine.info().ring_pages, 3);
  std::vector<Request> requests(3, Greedy(First(TextOf(0).tokens, 200), 240, {197}));
  std::vector<std::vector<Token>> alone;
  for (Request& request : requests) {
    request.sampler.temperature = 1, request.sampler.seed = alone.size();
    Sampler sampler = Sampler::Create(request.sampler, test.model.vocabulary).value();
    sampler.Observe(request.prompt);
    std::vector<Token>& reply = alone.emplace_back();
    for (std::vector<Token> next = request.prompt; static_cast<int>(reply.size()) < request.max_tokens;) {
      reply.push_back(sampler.Sample(engine.Prefill(0, next, Engine::kAllLogits).value()));
      next = {reply.back()};
    }
    engine.Truncate(0, 0);
  }
  const std::unique_ptr<Scheduler> scheduler = Scheduler::Start(*std::move(engine_made)).value();
  const std::vector<Answer> answers = AskTogether(*scheduler, requests);
  for (size_t i = 0; i < requests.size(); ++i) {
    EXPECT_EQ(answers[i].tokens, alone[i]) << answers[i].outcome.error;
    EXPECT_EQ(answers[i].outcome.cached_tokens, i == 0 ? 0 : 197);
  }
  EXPECT_GT(scheduler->statistics().preemptions, 0U);
}

}  // namespace
}  // namespace tandem
