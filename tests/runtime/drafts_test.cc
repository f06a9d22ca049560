// Drafts change no reply, and are used only where they pay.
#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <random>
#include <thread>

#include "runtime/generate/draft_budget.h"
#include "runtime/generate/lookup_drafter.h"
#include "tests/runtime/engine_variants.h"
#include "tests/runtime/scheduler_client.h"
#include "tests/support/status_matchers.h"
#include "tests/support/toy_dies.h"

namespace tandem {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

TEST(LookupDrafterTest, FollowsTheLongestMatchAndGuessesNoMoreThanMatched) {
  const auto draft = [](const std::vector<Token>& text, int most = 15) {
    return LookupDrafter().Draft(text, most);
  };
  EXPECT_THAT(draft({1}), IsEmpty());
  EXPECT_THAT(draft({1, 2, 3, 4, 9, 2, 3}), IsEmpty());
  EXPECT_THAT(draft({1, 2, 3, 4, 5, 6, 7, 1, 2, 3}), ElementsAre(4, 5, 6));
  EXPECT_THAT(draft({1, 2, 3, 4, 5, 6, 7, 1, 2, 3}, 2), ElementsAre(4, 5));
  EXPECT_THAT(draft({0, 1, 2, 3, 4, 4, 1, 2, 3, 5, 5, 0, 1, 2, 3}), ElementsAre(4, 4, 1, 2));
  EXPECT_THAT(draft({1, 2, 3, 4, 1, 2, 3, 5, 1, 2, 3}, 1), ElementsAre(5));
  EXPECT_THAT(draft({7, 8, 7, 8, 7, 8, 7}), ElementsAre(8, 7, 8, 7, 8));
}

TEST(LookupDrafterTest, ACopyGoesOnThroughTokensThatAreEverywhere) {
  std::vector<Token> file;
  for (Token line = 10; line < 210; ++line) file.insert(file.end(), {line, 1, 1, 2});
  std::vector<Token> text = Joined(file, First(file, 3));
  LookupDrafter drafter;
  for (size_t next = 3; next < file.size(); text.push_back(file[next++]))
    ASSERT_THAT(drafter.Draft(text, 1), ElementsAre(file[next])) << next;
}

// Streams of replies whose drafts are each right by `chance`, on dies where a step takes 1, and `row_cost`
// for each further row.
struct DraftSimulation {
  int streams;
  double chance;
  double row_cost;
  int slow_step = -1;
  double draft_cost = 0;  // If any, drafts are made only to be verified, or as trials.
  int reply_tokens = 1 << 20;
  int bad_steps = 0;  // At the start, in which every draft is wrong.
  double slowness = 100;

  // Tokens for a unit of time, over those of plain steps.
  double Gain() const {
    DraftBudget budget(kMaxBatchRows, /*adapts=*/true);
    DraftRecord record;
    std::mt19937 random(1);
    std::vector<Acceptance> acceptance(streams);
    std::vector<DraftBudget::Offer> offers(streams);
    std::vector<int> left(streams, reply_tokens);
    const auto cost = [&](int rows) { return 1 + row_cost * (rows - 1); };
    double tokens = 0;
    double time = 0;
    for (int step = 0; step < bad_steps + 2000; ++step) {
      if (step == bad_steps) tokens = time = 0;
      for (int i = 0; i < streams; ++i) {
        if (left[i] == 0) {
          left[i] = reply_tokens, acceptance[i] = {};
          budget.NotePrompt();
        }
        offers[i] = {std::min(15, left[i] - 1), acceptance[i].chance(record)};
      }
      const std::vector<int> counts = budget.Share(offers);
      std::vector<int> made = counts;
      std::vector<int> unused;
      for (int i = 0; i < streams; ++i) {
        if (draft_cost == 0) made[i] = offers[i].drafts;
        if (offers[i].drafts > 0 && made[i] == 0) unused.push_back(i);
      }
      if (const std::optional<size_t> trial = record.ChooseTrial(unused.size())) made[unused[*trial]] = 1;
      int rows = 0;
      int burst = 0;
      for (int i = 0; i < streams; ++i) {
        rows += 1 + counts[i];
        std::vector<Token> text;  // Each draft is 1.
        do {
          text.push_back(random() % 1000 < 1000 * chance && step >= bad_steps ? 1 : 0);
        } while (text.back() == 1 && static_cast<int>(text.size()) <= counts[i]);
        acceptance[i].NoteDrafts(0, std::vector<Token>(made[i], 1));
        acceptance[i].NoteText(text, record);
        const int given = static_cast<int>(text.size());
        burst += given;
        left[i] -= given;
      }
      const auto with = [&](const std::vector<int>& drafts) {
        return cost(rows) + draft_cost * std::accumulate(drafts.begin(), drafts.end(), 0);
      };
      tokens += burst;
      time += with(made);
      budget.Spent(streams, rows, burst, with(counts) * (step == slow_step ? slowness : 1));
    }
    return tokens / time / (streams / cost(streams));
  }
};

TEST(DraftBudgetTest, LosesUnderThreePercentWhateverTheDraftsAreWorth) {
  for (const int streams : {1, 4}) {
    for (const double chance : {0.0, 0.2, 0.5, 0.8, 1.0}) {
      for (const double row_cost : {0.02, 0.3, 1.0}) {
        for (const auto& [draft_cost, length] :
             {std::pair(0.0, 1 << 20), {0.0, 100}, {0.2, 1 << 20}, {0.2, 100}, {0.2, 20}}) {
          EXPECT_GT((DraftSimulation{streams, chance, row_cost, -1, draft_cost, length}.Gain()), 0.97)
              << streams << " " << chance << " " << row_cost << " " << draft_cost << " " << length;
        }
      }
    }
  }
}

// A draft pays here only at a chance of over 0.6.
TEST(DraftBudgetTest, ShortRepliesUseAGoodCostlyDrafterEvenAfterABadSpell) {
  for (const double chance : {0.9, 1.0}) {
    double best = 1;
    double tokens = 1;
    for (int drafts = 1; drafts < kMaxBatchRows; ++drafts)
      best = std::max(best, (tokens += std::pow(chance, drafts)) / (1 + 0.55 * drafts));
    for (const int length : {30, 100}) {
      for (const int bad_steps : {0, 1000}) {
        const double gain = DraftSimulation{1, chance, 0.4, -1, 0.15, length, bad_steps}.Gain();
        EXPECT_GT(gain - 1, (bad_steps == 0 ? 0.7 : 0.5) * (best - 1))
            << chance << " " << length << " " << bad_steps;
      }
    }
  }
}

// It is not so slow that its rows could not explain it.
TEST(DraftBudgetTest, ASlowStepOfRightDraftsIsSoonForgotten) {
  for (const int slow_step : {2, 3}) {
    const DraftSimulation dies = {1, 1.0, 0.4, slow_step, 0.15, 100, 0, /*slowness=*/2};
    EXPECT_GT(dies.Gain(), 0.8 * 16 / (1 + 0.55 * 15)) << slow_step;
  }
}

TEST(DraftRecordTest, TrialsComeAtOnceWhileTheyAreRightAndThenRarely) {
  const auto trials = [](bool right, int steps) {
    DraftRecord record;
    size_t count = 0;
    for (int step = 0; step < steps; ++step) {
      const std::optional<size_t> run = record.ChooseTrial(/*unused=*/4);
      if (!run) continue;
      EXPECT_EQ(*run, count++ % 4);
      record.Note(right);
    }
    return count;
  };
  EXPECT_EQ(trials(true, 16), 16);
  EXPECT_EQ(trials(false, 16), 2);
  EXPECT_EQ(trials(false, 3200), 102);
  EXPECT_LE(trials(true, 3200), 16 + 100 + 50);
}

TEST(DraftBudgetTest, ComesNearTheBestFixedNumberEvenAfterASlowStep) {
  for (const double chance : {0.6, 0.9, 1.0}) {
    double best = 1;
    double tokens = 1;
    for (int drafts = 1; drafts < kMaxBatchRows; ++drafts)
      best = std::max(best, (tokens += std::pow(chance, drafts)) / (1 + 0.1 * drafts));
    for (const int slow_step : {-1, 0, 2, 3, 50})
      EXPECT_GT((DraftSimulation{1, chance, 0.1, slow_step}.Gain()), 0.85 * best)
          << chance << " " << slow_step;
  }
}

TEST(DraftBudgetTest, ANumberGivenByHandIsCutOnlyByTheStepsRows) {
  const DraftBudget budget(8, /*adapts=*/false);
  EXPECT_THAT(budget.Share({{3, 0.001}}), ElementsAre(3));
  EXPECT_THAT(budget.Share({{3, 0.5}, {0, 0.5}, {0, 0.5}, {3, 0.5}}), ElementsAre(2, 0, 0, 2));
  EXPECT_THAT(budget.Share(std::vector<DraftBudget::Offer>(8, {3, 1})), testing::Each(0));
}

// Knows every text, and errs at each place of its drafts in turn, and then at none.
class ErringDrafter : public Drafter {
 public:
  ErringDrafter(const std::vector<std::vector<Token>>& texts, int vocabulary)
      : texts_(texts), vocabulary_(vocabulary) {}

  std::vector<Token> Draft(absl::Span<const Token> text, int most) override {
    for (const absl::Span<const Token> whole : texts_) {
      if (whole.size() <= text.size() || whole.first(text.size()) != text) continue;
      std::vector<Token> drafts(whole.begin() + text.size(), whole.end());
      drafts.resize(most, 1);
      if (const int wrong = calls_++ % (most + 2); wrong < most)
        drafts[wrong] = (drafts[wrong] + 1) % vocabulary_;
      return drafts;
    }
    return {};
  }

 private:
  const std::vector<std::vector<Token>>& texts_;
  const int vocabulary_;
  int calls_ = 0;
};

SchedulerOptions Erring(const std::vector<std::vector<Token>>& texts, int vocabulary) {
  SchedulerOptions options;
  options.make_drafter = [&texts, vocabulary] { return std::make_unique<ErringDrafter>(texts, vocabulary); };
  return options;
}

EngineInfo ToyWithDrafts(int sequences, int context, bool hybrid, int draft_tokens, int pages = 0) {
  EngineInfo info = ToyDies::Describe(sequences, context, /*chunk=*/32, hybrid, pages);
  info.config.draft = Draft::kLookup;
  info.config.draft_tokens = draft_tokens;
  return info;
}

// The prompt and its reply, from the toy model itself.
std::vector<Token> ToyText(const Request& request) {
  Sampler sampler = Sampler::Create(request.sampler, 50).value();
  sampler.Observe(request.prompt);
  std::vector<Token> text = request.prompt;
  for (int count = 0; count < request.max_tokens; ++count) {
    text.push_back(sampler.Sample({{}, ToyDies::LogitsAfter(text, 50)}));
    if (std::count(request.end_tokens.begin(), request.end_tokens.end(), text.back()) > 0) break;
  }
  return text;
}

class ToyDraftsTest : public testing::TestWithParam<bool> {};
INSTANTIATE_TEST_SUITE_P(All, ToyDraftsTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "hybrid" : "dense"; });

TEST_P(ToyDraftsTest, TheEngineHoldsOnlyWhatWasAccepted) {
  const ToyEngine toy(ToyWithDrafts(1, 200, GetParam(), 0));
  Engine& engine = *toy.engine;
  const auto ignore = [](size_t, const Prediction&) { return absl::OkStatus(); };
  const std::vector<Token> text = RandomTokens(80, 50, 1);
  for (int accepted = 0; accepted <= 4; ++accepted) {
    engine.Truncate(0, 0);
    ASSERT_OK(engine.Prefill(0, First(text, 61), 1).status());
    std::vector<Token> guess(text.begin() + 61, text.begin() + 66);
    for (int wrong = 1 + accepted; wrong < 5; ++wrong) guess[wrong] = (guess[wrong] + 1) % 50;
    Engine::Run run = {0, guess};
    run.drafts = 4;
    ASSERT_OK(engine.Step({run}, ignore));
    EXPECT_EQ(engine.Length(0), 61);
    EXPECT_THAT(ErrorOf(engine.Step({run}, ignore)), HasSubstr("call Accept"));
    EXPECT_THAT(ErrorOf(engine.Accept(0, 5)), HasSubstr("4 drafts open"));
    ASSERT_OK(engine.Accept(0, accepted));
    EXPECT_EQ(engine.Length(0), 62 + accepted);
    EXPECT_EQ(engine.Prefill(0, absl::MakeSpan(text).subspan(engine.Length(0)), Engine::kAllLogits)->logits,
              ToyDies::LogitsAfter(text, 50));
  }
  Engine::Run run = {0, text};
  run.drafts = 2;
  EXPECT_THAT(ErrorOf(engine.Step({run}, ignore)), HasSubstr("up to 16 tokens"));
  run.tokens = run.tokens.first(2);
  EXPECT_THAT(ErrorOf(engine.Step({run}, ignore)), HasSubstr("a token before them"));
  const ToyEngine plain(ToyDies::Describe(1, 200, 32, GetParam()));
  EXPECT_THAT(ErrorOf(plain.engine->Step({run}, ignore)), HasSubstr("made without drafts"));
}

TEST_P(ToyDraftsTest, AReplyEndsAtEachPlaceOfABurstAndItsTimeIsDivided) {
  const std::vector<Token> prompt = RandomTokens(20, 50, 2);
  const std::vector<std::vector<Token>> texts = {ToyText(Greedy(prompt, 60))};
  for (int length = 1; length <= 40; ++length) {
    for (const Outcome::Reason reason :
         {Outcome::Reason::kTokenLimit, Outcome::Reason::kStopped, Outcome::Reason::kContextFull}) {
      ToyEngine toy(
          ToyWithDrafts(1, reason == Outcome::Reason::kContextFull ? 19 + length : 100, GetParam(), 4));
      const auto scheduler = Scheduler::Start(std::move(toy.engine), Erring(texts, 50)).value();
      const Answer answer =
          Asked(*scheduler, Greedy(prompt, reason == Outcome::Reason::kTokenLimit ? length : 60),
                [&](const TokenEvent& event) {
                  return reason != Outcome::Reason::kStopped || event.index + 1 < length;
                })
              .answer.get();
      ASSERT_EQ(answer.outcome.reason, reason) << answer.outcome.error;
      ASSERT_EQ(Joined(prompt, answer.tokens), First(texts[0], 20 + length));
      EXPECT_EQ(answer.outcome.accepted_tokens, length - 1 - answer.events.back().step);
      EXPECT_EQ(scheduler->statistics().generated_tokens, length);
      EXPECT_EQ(scheduler->statistics().drafted_tokens, answer.outcome.drafted_tokens);
      EXPECT_GE(answer.outcome.accepted_tokens, length / 4);
      if (reason == Outcome::Reason::kStopped) continue;
      double ms = 0;
      for (const TokenEvent& event : answer.events) ms += event.index > 0 ? event.latency_ms : 0;
      EXPECT_NEAR(ms, answer.outcome.decode_ms, 1e-9);
    }
  }
}

TEST_P(ToyDraftsTest, NoStepGrowsAfterWrongDrafts) {
  const Request request = Greedy(RandomTokens(20, 50, 2), 60);
  const std::vector<std::vector<Token>> texts = {ToyText(request)};
  ToyEngine toy(ToyWithDrafts(1, 100, GetParam(), 4));
  const auto scheduler = Scheduler::Start(std::move(toy.engine), Erring(texts, 50)).value();
  const Answer answer = Ask(*scheduler, request);
  ASSERT_EQ(Joined(request.prompt, answer.tokens), texts[0]);
  const int rejected = answer.outcome.drafted_tokens - answer.outcome.accepted_tokens;
  EXPECT_GT(rejected, 20);
  int rows = 0;
  for (const ToyDies::Call& call : toy.dies->calls) {
    if (rows >= 20) {
      EXPECT_LE(call.rows, 5);
    }
    rows += call.rows;
  }
  EXPECT_EQ(rows, 20 + 59 + rejected);  // No token has run twice.
}

// Later prompts go on from earlier texts, so a rejected token in a page or a state would change their
// replies.
TEST_P(ToyDraftsTest, RepliesSurviveBatchesCancellingPreemptionAndReuse) {
  SchedulerStatistics sum;
  for (int seed = 0; seed < 24; ++seed) {
    std::mt19937 random(seed);
    std::vector<std::vector<Token>> texts = {{}};
    ToyEngine toy(ToyWithDrafts(4, 400, GetParam(), seed % 8 * 2, /*pages=*/7));
    const auto scheduler = Scheduler::Start(std::move(toy.engine), Erring(texts, 50)).value();
    for (int wave = 0; wave < 6; ++wave) {
      std::vector<Request> requests;
      for (int i = 0; i < 5; ++i) {
        std::vector<Token> start = texts[texts.size() - 1 - random() % std::min<size_t>(texts.size(), 8)];
        if (start.size() > 240) start.resize(random() % 240);
        Request& request = requests.emplace_back(
            Greedy(Joined(start, RandomTokens(1 + random() % 30, 50, random())), 1 + random() % 130));
        request.sampler.temperature = random() % 2;
        request.sampler.seed = random();
        request.sampler.frequency_penalty = random() % 2 * 0.3;
        request.sampler.repeat_penalty = 1 + random() % 2 * 0.5;
        request.logprobs = random() % 5 == 0;
        if (random() % 4 == 0) request.end_tokens = {7};
        texts.push_back(ToyText(request));
      }
      const int cancel_at = static_cast<int>(random() % 40);
      std::vector<Asked> asked;
      AtOnce(*scheduler, [&] {
        for (const Request& request : requests) {
          asked.emplace_back(*scheduler, request, [&, first = asked.empty()](const TokenEvent& event) {
            if (first && event.index == cancel_at) scheduler->Cancel(asked[0].id);
            return true;
          });
        }
      });
      for (size_t i = 0; i < requests.size(); ++i) {
        const Answer answer = asked[i].answer.get();
        std::vector<Token> expected = texts[texts.size() - requests.size() + i];
        if (i == 0) expected.resize(std::min(expected.size(), requests[i].prompt.size() + cancel_at + 1));
        EXPECT_EQ(Joined(requests[i].prompt, answer.tokens), expected) << seed << answer.outcome.error;
      }
    }
    const SchedulerStatistics statistics = scheduler->statistics();
    EXPECT_EQ(statistics.used_pages, 0);
    sum.preemptions += statistics.preemptions;
    sum.cache_hits += statistics.cache_hits;
    sum.drafted_tokens += statistics.drafted_tokens;
    sum.accepted_tokens += statistics.accepted_tokens;
  }
  EXPECT_GT(sum.preemptions, 5U);
  EXPECT_GT(sum.cache_hits, 30U);
  EXPECT_GT(sum.accepted_tokens, 1000U);
  EXPECT_GT(sum.drafted_tokens, sum.accepted_tokens + 1000);
}

class DraftsOnDiesTest : public VariantTest {};
INSTANTIATE_TEST_SUITE_P(All, DraftsOnDiesTest,
                         testing::ValuesIn(SupportedVariants([](const Variant& variant) {
                           return IsUsual(variant) && variant.dies() <= 2;
                         })),
                         testing::PrintToStringParamName());

TEST_P(DraftsOnDiesTest, EachSequenceOfAStepRollsBackToItsOwnWrongDraft) {
  EngineCase test = {"qwen35", TinyModel("qwen35"), /*tokens=*/100, /*chunk=*/32, /*sequences=*/3};
  TinyModel& m = test.model;
  m.width = 64, m.ffn = 64, m.heads = 2, m.head_dim = 32, m.state_dim = 32;
  CREATE_OR_GIVE_UP(engine, m.Build(), test, {{"draft", "lookup"}});
  const std::vector<Token> texts[] = {RandomTokens(60, m.vocabulary, 1), RandomTokens(60, m.vocabulary, 2)};
  const auto next_logits = [&](int sequence, const std::vector<Token>& text) {
    return engine.Decode({{sequence, text[engine.Length(sequence)]}}, Engine::kAllLogits).value()[0].logits;
  };
  std::vector<std::vector<float>> expected[2];
  for (const int sequence : {0, 1}) {
    engine.Truncate(2, 0);
    while (engine.Length(2) < 60) expected[sequence].push_back(next_logits(2, texts[sequence]));
  }
  for (int round = 0; round < 16; ++round) {
    SCOPED_TRACE(round);
    const int accepted[] = {round % 4, round / 4};
    std::vector<Token> tokens[2];
    std::vector<Engine::Run> runs;
    for (const int sequence : {1, 0}) {
      if (round % 8 == 0) engine.Truncate(sequence, 0);
      const auto first = texts[sequence].begin() + engine.Length(sequence);
      tokens[sequence].assign(first, first + 1 + accepted[sequence]);
      tokens[sequence].resize(4, 7);
      runs.emplace_back(Engine::Run{sequence, tokens[sequence]}).drafts = 3;
    }
    ASSERT_OK(engine.Step(runs, [](size_t, const Prediction&) { return absl::OkStatus(); }));
    for (const int sequence : {round % 2, 1 - round % 2}) {
      const int before = engine.Length(sequence);
      ASSERT_OK(engine.Accept(sequence, accepted[sequence]));
      ASSERT_EQ(engine.Length(sequence), before + 1 + accepted[sequence]);
    }
    for (const int sequence : {0, 1}) {
      const int length = engine.Length(sequence);
      ASSERT_EQ(next_logits(sequence, texts[sequence]), expected[sequence][length]) << sequence;
    }
  }
}

TEST_P(DraftsOnDiesTest, ASeedGivesTheSameTokensAndLogprobsWithAndWithoutDrafts) {
  for (const char* architecture : {"qwen3", "qwen35moe"}) {
    SCOPED_TRACE(architecture);
    EngineCase test = {architecture, TinyModel(architecture), /*tokens=*/160, /*chunk=*/64, /*sequences=*/3};
    TinyModel& m = test.model;
    m.width = 64, m.ffn = 64, m.expert_ffn = 64, m.shared_ffn = 64, m.heads = 2, m.head_dim = 32,
    m.state_dim = 32;
    const Checkpoint checkpoint = m.Build();
    std::vector<Request> requests;
    for (int i = 0; i < 4; ++i) requests.push_back(Greedy(RandomTokens(40 + 3 * i, m.vocabulary, i), 40));
    requests[0].sampler.presence_penalty = 100;
    requests[1].sampler.temperature = 1, requests[1].sampler.repeat_penalty = 3;
    requests[2].sampler.temperature = 1, requests[2].sampler.frequency_penalty = 1,
    requests[2].logprobs = true;
    requests[3].masks = Strides(m.vocabulary, 3);

    CREATE_OR_GIVE_UP(plain, checkpoint, test, {{"draft", "off"}});
    EXPECT_EQ(plain.most_draft_rows(), 0);
    auto scheduler = Scheduler::Start(*std::move(plain_made)).value();
    std::vector<Answer> expected;
    std::vector<std::vector<Token>> texts;
    for (size_t i = 0; i < 5; ++i) {
      if (i == 4) requests.push_back(Greedy(Joined(texts[1], {5}), 40));  // It reuses a reply.
      expected.push_back(Ask(*scheduler, requests[i]));
      texts.push_back(Joined(requests[i].prompt, expected[i].tokens));
    }
    const auto sequel = [&](int length) {  // It goes on from so many tokens of the first reply.
      Request request = requests[0];
      request.prompt = First(texts[0], 40 + length);
      request.max_tokens = 6;
      request.cache_salt = std::to_string(length);
      return request;
    };
    std::map<int, std::vector<Token>> sequels;
    for (int length = 26; length < 31; ++length) sequels[length] = Ask(*scheduler, sequel(length)).tokens;
    scheduler.reset();

    CREATE_OR_GIVE_UP(engine, checkpoint, test, {{"draft", "lookup"}, {"draft-tokens", "4"}});
    EXPECT_EQ(engine.most_draft_rows(), 16);
    scheduler = Scheduler::Start(*std::move(engine_made), Erring(texts, m.vocabulary)).value();
    for (const size_t i : {0, 1, 4, 2, 3}) {
      const Answer answer = Ask(*scheduler, requests[i]);
      ASSERT_EQ(answer.tokens, expected[i].tokens) << i << answer.outcome.error;
      for (size_t k = 0; k < answer.events.size(); ++k)
        EXPECT_EQ(answer.events[k].logprob, expected[i].events[k].logprob);
      EXPECT_GT(answer.outcome.accepted_tokens, requests[i].masks ? 0 : 10) << i;  // A mask may be late.
      EXPECT_GT(answer.outcome.drafted_tokens, answer.outcome.accepted_tokens) << i;
      EXPECT_EQ(answer.outcome.cached_tokens > 64, i == 4);
    }
    const std::vector<Answer> batch = AskTogether(*scheduler, requests);
    for (size_t i = 0; i < requests.size(); ++i) EXPECT_EQ(batch[i].tokens, expected[i].tokens) << i;
    EXPECT_GT(batch[0].outcome.accepted_tokens, 0);
    EXPECT_GT(batch[1].outcome.accepted_tokens, 0);

    // What a cancelled reply leaves, at each place of a burst, is reused by the next request.
    int reused = 0;
    for (int length = 26; length < 31; ++length) {
      Request request = requests[0];
      request.cache_salt = sequel(length).cache_salt;
      std::optional<Asked> cancelled;
      std::optional<Asked> beside;
      AtOnce(*scheduler, [&] {
        cancelled.emplace(*scheduler, request, [&](const TokenEvent& event) {
          if (event.index + 1 == length) scheduler->Cancel(cancelled->id);
          return true;
        });
        beside.emplace(*scheduler, requests[1]);
      });
      const Answer answer = cancelled->answer.get();
      EXPECT_EQ(answer.outcome.reason, Outcome::Reason::kCancelled);
      EXPECT_EQ(answer.tokens, First(expected[0].tokens, length));
      EXPECT_GT(answer.outcome.accepted_tokens, 0);
      EXPECT_EQ(beside->answer.get().tokens, expected[1].tokens);
      const Answer rest = Ask(*scheduler, sequel(length));
      EXPECT_EQ(rest.tokens, sequels[length]) << length;
      reused += rest.outcome.cached_tokens >= 64 ? 1 : 0;
    }
    EXPECT_GT(reused, 0);

    Request slow = requests[3];
    slow.masks = Strides(m.vocabulary, 3, [calls = 0]() mutable {
      if (++calls % 4 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    });
    EXPECT_EQ(AskTogether(*scheduler, {slow, requests[0]})[0].tokens, expected[3].tokens);
    for (const size_t length : {1, 2, 7, 8}) {
      Request failing = requests[3];
      failing.masks = [length, masks = failing.masks](absl::Span<const Token> reply) {
        return reply.size() < length ? masks(reply) : absl::InvalidArgumentError("no way on");
      };
      const Answer answer = Ask(*scheduler, failing);
      EXPECT_EQ(answer.tokens, First(expected[3].tokens, length));
      EXPECT_EQ(answer.outcome.error, absl::InvalidArgumentError("no way on"));
    }
  }
}

}  // namespace
}  // namespace tandem
