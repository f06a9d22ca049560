// A mistake in the MTP block only makes its drafts worse, so they are held to a reference and to a model that
// they must predict.
#include <algorithm>
#include <cmath>
#include <functional>

#include "models/spec.h"
#include "tests/runtime/engine_variants.h"
#include "tests/runtime/scheduler_client.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace tandem {
namespace {

EngineCase CaseWithMtp(const char* architecture) {
  EngineCase test = {architecture, TinyModel(architecture), /*tokens=*/200, /*chunk=*/24, /*sequences=*/2};
  TinyModel& m = test.model;
  m.width = 64, m.ffn = 64, m.expert_ffn = 64, m.shared_ffn = 64, m.heads = 4, m.head_dim = 32,
  m.state_dim = 32;
  m.vocabulary = 400, m.mtp = true;
  return test;
}

class MtpTest : public VariantTest {};
INSTANTIATE_TEST_SUITE_P(All, MtpTest, testing::ValuesIn(SupportedVariants([](const Variant& variant) {
                           return IsUsual(variant);
                         })),
                         testing::PrintToStringParamName());

TEST_P(MtpTest, DraftsMatchTheReferenceAfterPromptsBatchesAndEachRollback) {
  for (const char* architecture : {"qwen35", "qwen35moe"}) {
    SCOPED_TRACE(architecture);
    EngineCase test = CaseWithMtp(architecture);
    test.model.types = {DType::kQ8_0, DType::kF32};
    const Checkpoint checkpoint = test.model.Build();
    CREATE_OR_GIVE_UP(engine, checkpoint, test, {{"draft", "mtp"}});
    const std::vector<Token> text = RandomTokens(90, test.model.vocabulary, 1);
    const auto from_held = [&](size_t end) {
      return absl::MakeSpan(text).first(end).subspan(engine.Length(1));
    };
    const auto check = [&](int length) {
      SCOPED_TRACE(length);
      ASSERT_OK_AND_ASSIGN(
          const std::vector<Prediction> drafts,
          engine.PredictDrafts({1, from_held(length), Engine::Predict::kAfterLast, Engine::kAllLogits}, 3));
      std::vector<Token> tokens = First(text, length);
      for (const Prediction& draft : drafts)
        tokens.push_back(std::max_element(draft.logits.begin(), draft.logits.end()) - draft.logits.begin());
      const auto expected = ReferenceDraftLogits(checkpoint, tokens, length - 1);
      for (size_t i = 0; i < drafts.size(); ++i)
        ASSERT_THAT(drafts[i].logits, testing::Pointwise(testing::DoubleNear(5e-4), expected[length - 1 + i]))
            << i;
    };

    ASSERT_OK(
        engine.Prefill(1, {1, 2, 3}, 1).status());  // It leaves a state that the next text must not see.
    engine.Truncate(1, 0);
    check(1);
    ASSERT_OK(engine.Prefill(1, First(text, 58), 1).status());
    check(59);
    ASSERT_OK(engine.Decode({{0, 9}, {1, text[58]}}, 1).status());
    int length = 60;
    check(length);
    for (const int accepted : {0, 2, 3, 1}) {
      std::vector<Token> tokens(from_held(length + 3).begin(), from_held(length + 3).end());
      std::fill(tokens.end() - (3 - accepted), tokens.end(), 7);
      const std::vector<Token> others = {5, 6, 8};
      Engine::Run runs[] = {{0, others}, {1, tokens}};
      runs[0].drafts = 2, runs[1].drafts = 3;
      ASSERT_OK(engine.Step(runs, [](size_t, const Prediction&) { return absl::OkStatus(); }));
      ASSERT_OK(engine.Accept(0, 1));
      ASSERT_OK(engine.Accept(1, accepted));
      check(length += accepted + 1);
    }
  }
}

void Rewire(Checkpoint& model, const std::string& name,
            const std::function<float(int row, int col)>& weight) {
  Tensor& tensor = const_cast<Tensor&>(*model.Find(name + ".weight"));
  tensor.row = [weight, cols = static_cast<int>(tensor.cols)](int64_t row, uint8_t* scratch) {
    for (int col = 0; col < cols; ++col)
      reinterpret_cast<float*>(scratch)[col] = weight(static_cast<int>(row), col);
    return scratch;
  };
}

// A token is two digits in base 20, and the next has them 3 and 7 higher. The block can get the first digit
// only from the embedding, and the second only from the state. Every norm flips other signs, so none may be
// missed or swapped.
Checkpoint WiredModel(const TinyModel& recipe) {
  Checkpoint model = recipe.Build();
  const auto sign = [](int norm, int col) { return (col % 20 + 1) >> norm & 1 ? -1.0F : 1.0F; };
  const auto spells = [](int high, int low, int col) {
    return col == high % 20 || col == 20 + low % 20 ? 1.0F : 0.0F;
  };
  for (const Tensor& tensor : std::vector<Tensor>(model.tensors)) {
    for (const char* part : {".attn_output.", ".ssm_out.", ".ffn_down."}) {
      if (tensor.name.find(part) != std::string::npos)
        Rewire(model, tensor.name.substr(0, tensor.name.rfind('.')), [](int, int) { return 0.0F; });
    }
  }
  const std::string block = "blk.3.nextn.";
  const std::string norms[] = {"output_norm", block + "enorm", block + "hnorm", block + "shared_head_norm"};
  for (int norm = 0; norm < 4; ++norm)
    Rewire(model, norms[norm], [=](int, int col) { return sign(norm, col); });
  Rewire(model, "token_embd", [=](int token, int col) { return spells(token / 20, token, col); });
  Rewire(model, "output",
         [=](int token, int col) { return sign(0, col) * spells(token / 20 + 17, token + 13, col); });
  Rewire(model, block + "eh_proj", [=](int row, int col) {
    const float out = sign(0, row) * sign(3, row);
    if (row < 20) return col == row ? out * sign(1, col) : 0;
    const int before = 20 + (row + 13) % 20;
    return row < 40 && col == 64 + before ? out * sign(0, before) * sign(2, before) : 0;
  });
  return model;
}

TEST_P(MtpTest, EveryDraftOfAWiredModelIsAcceptedAlsoFromAReusedPrefix) {
  const EngineCase test = CaseWithMtp("qwen35");
  CREATE_OR_GIVE_UP(engine, WiredModel(test.model), test, {{"draft", "mtp"}, {"draft-tokens", "3"}});
  EXPECT_EQ(engine.info().config.draft, Draft::kMtp);
  const auto scheduler = Scheduler::Start(*std::move(engine_made)).value();
  const std::vector<Request> requests = {Greedy(RandomTokens(80, 400, 1), 41), Greedy({123}, 41)};
  for (const int cached : {0, 64}) {
    const std::vector<Answer> answers = AskTogether(*scheduler, requests);
    EXPECT_EQ(answers[0].outcome.cached_tokens, cached);
    for (size_t i = 0; i < answers.size(); ++i) {
      ASSERT_EQ(answers[i].tokens.size(), 41U) << answers[i].outcome.error;
      Token token = requests[i].prompt.back();
      for (const Token next : answers[i].tokens)
        ASSERT_EQ(next, token = (token / 20 + 3) % 20 * 20 + (token + 7) % 20);
      EXPECT_GE(answers[i].outcome.drafted_tokens, 24);
      EXPECT_EQ(answers[i].outcome.accepted_tokens, answers[i].outcome.drafted_tokens);
    }
  }
}

TEST_P(MtpTest, AnotherSequencesDraftsAreTheSameFromSharedPages) {
  const EngineCase test = CaseWithMtp("qwen35");
  Checkpoint checkpoint = test.model.Build();
  Rewire(checkpoint, "output", [](int row, int col) { return row < 3 && col == row ? 9.0F : 0.0F; });
  CREATE_OR_GIVE_UP(engine, checkpoint, test, {{"draft", "mtp"}, {"draft-tokens", "3"}});
  const auto scheduler = Scheduler::Start(*std::move(engine_made)).value();
  Request request = Greedy(RandomTokens(66, 400, 1), 100);
  request.snapshot_at = {64};
  const Answer fresh = Ask(*scheduler, request);
  const Answer again = Ask(*scheduler, request);
  EXPECT_GE(again.outcome.cached_tokens, 64);
  EXPECT_GT(fresh.outcome.accepted_tokens, 0);
  ASSERT_EQ(again.tokens, fresh.tokens);
  for (size_t i = 0; i < fresh.events.size(); ++i) EXPECT_EQ(again.events[i].step, fresh.events[i].step) << i;
}

TEST_P(MtpTest, ARandomOrDamagedBlockChangesNoReply) {
  const EngineCase test = CaseWithMtp("qwen35");
  Checkpoint checkpoint = test.model.Build();
  Request request = Greedy(RandomTokens(50, 400, 1), 30);
  request.sampler.temperature = 1, request.sampler.presence_penalty = 1;
  CREATE_OR_GIVE_UP(plain, checkpoint, test, {{"draft", "off"}});
  EXPECT_THAT(ErrorOf(plain.PredictDrafts({0, {1}}, 1)), testing::HasSubstr("made without"));
  const Answer expected = Ask(*Scheduler::Start(*std::move(plain_made)).value(), request);
  for (const bool damaged : {false, true}) {
    if (damaged) Rewire(checkpoint, "blk.3.nextn.eh_proj", [](int, int) { return NAN; });
    ASSERT_OK_AND_ASSIGN(auto engine, Create(checkpoint, test, {{"draft", "mtp"}, {"draft-tokens", "2"}}));
    const Answer answer = Ask(*Scheduler::Start(std::move(engine)).value(), request);
    EXPECT_EQ(answer.tokens, expected.tokens) << answer.outcome.error;
    EXPECT_EQ(answer.outcome.drafted_tokens > 0, !damaged);
  }
  checkpoint.tensors.erase(checkpoint.tensors.end() - 2);
  EXPECT_THAT(ErrorOf(Create(checkpoint, test, {{"draft", "mtp"}})),
              testing::HasSubstr("nextn.hnorm.weight' is missing"));
  EXPECT_OK(Create(checkpoint, test, {{"draft", "auto"}}).status());
}

}  // namespace
}  // namespace tandem
