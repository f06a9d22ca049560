// How the scheduler admits, batches, preempts and ends requests.
#include <algorithm>
#include <cmath>
#include <random>
#include <string>
#include <thread>

#include "tests/runtime/toy_scheduler.h"
#include "tests/support/status_matchers.h"

namespace tandem::toy {
namespace {

using Reason = Outcome::Reason;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

TEST_F(SchedulerTest, EndsForEachReason) {
  Scheduler& scheduler = Start(1);
  const auto end_of = [](const Answer& answer) {
    EXPECT_EQ(answer.outcome.generated_tokens, static_cast<int>(answer.tokens.size()));
    return std::pair(answer.outcome.reason, answer.outcome.generated_tokens);
  };
  Request request = Greedy(Text(20, 1), 6);
  const Answer whole = Ask(scheduler, request);
  ASSERT_EQ(whole.tokens, Expected(request));
  EXPECT_EQ(end_of(whole), std::pair(Reason::kTokenLimit, 6));
  EXPECT_EQ(std::pair(whole.events[2].index, whole.events[2].position), std::pair(2, 22));
  EXPECT_DOUBLE_EQ(whole.outcome.queue_ms + whole.outcome.prompt_ms, whole.events[0].latency_ms);

  const auto until_third = [](const TokenEvent& event) { return event.index < 2; };
  EXPECT_EQ(end_of(Asked(scheduler, request, until_third).answer.get()), std::pair(Reason::kStopped, 3));
  request.end_tokens = {whole.tokens[0]};
  const Answer ended = Ask(scheduler, request);
  EXPECT_EQ(end_of(ended), std::pair(Reason::kEndToken, 1));
  EXPECT_TRUE(ended.events[0].is_end);
  EXPECT_EQ(end_of(Ask(scheduler, Greedy(Text(20, 1), 0))), std::pair(Reason::kTokenLimit, 0));
  EXPECT_EQ(end_of(Ask(scheduler, Greedy(Text(kContext - 2, 1), 9))), std::pair(Reason::kContextFull, 3));
  EXPECT_EQ(end_of(Ask(scheduler, Greedy(Text(kContext, 1), 9))), std::pair(Reason::kContextFull, 1));
}

TEST_F(SchedulerTest, RefusesWhatCannotRun) {
  Scheduler& scheduler = Start(1);
  const absl::Status too_long = Ask(scheduler, Greedy(Text(kContext + 1, 1), 1)).outcome.error;
  EXPECT_TRUE(absl::IsOutOfRange(too_long));
  EXPECT_THAT(ErrorOf(too_long), AllOf(HasSubstr("maximum context length is 3000"), HasSubstr("3001")));
  std::vector<Request> bad = {Greedy({}, 1),   Greedy({kVocabulary}, 1), Greedy({-1}, 1),
                              Greedy({1}, -1), Greedy({1}, 1),           Greedy({1}, 1)};
  bad[4].top_logprobs = 21;
  bad[5].sampler.top_p = 2;
  for (const Request& request : bad)
    EXPECT_TRUE(absl::IsInvalidArgument(Ask(scheduler, request).outcome.error));
  EXPECT_EQ(scheduler.statistics().accepted, 0U);
}

TEST_F(SchedulerTest, TheQueueIsBoundedAndKeepsItsOrder) {
  options_.queue = 3;
  Scheduler& scheduler = Start(1);
  std::vector<int> order;
  std::vector<Asked> asked;
  AtOnce(scheduler, [&] {
    for (int i = 0; i < 5; ++i) {
      asked.emplace_back(scheduler, Greedy(Text(500 - 100 * i, i), 2), [&order, i](const TokenEvent& event) {
        if (event.index == 0) order.push_back(i);
        return true;
      });
    }
  });
  for (int i = 0; i < 5; ++i)
    EXPECT_EQ(absl::IsResourceExhausted(asked[i].answer.get().outcome.error), i == 4);
  EXPECT_THAT(order, ElementsAre(0, 1, 2, 3));
  const SchedulerStatistics statistics = scheduler.statistics();
  EXPECT_EQ(statistics.refused, 1U);
  EXPECT_EQ(statistics.queued + statistics.running, 0);
  EXPECT_EQ(statistics.prompt_tokens, 1400U);
  EXPECT_EQ(statistics.generated_tokens, 8U);
  EXPECT_EQ(statistics.dies[0].wait_ms, 8);
}

TEST_F(SchedulerTest, RepliesShareStepsAndOnlyTheRowThatNeedsAllLogitsGetsThem) {
  std::vector<Request> requests = {Greedy(Text(30, 1), 40), Greedy(Text(30, 2), 40), Greedy(Text(30, 3), 40)};
  requests[1].sampler = {};
  requests[1].sampler.top_k = 20;
  requests[2].logprobs = true;
  const std::vector<Answer> answers = AskTogether(Start(3), requests);
  for (size_t i = 0; i < requests.size(); ++i) EXPECT_EQ(answers[i].tokens, Expected(requests[i]));
  int all_logits = 0;
  int shared_steps = 0;
  for (const Call& call : engine_->calls) {
    all_logits += call.all_logits;
    shared_steps += !call.prefills() && call.rows > 1 ? 1 : 0;
  }
  EXPECT_EQ(all_logits, 40);
  EXPECT_GE(shared_steps, 39);
}

TEST_F(SchedulerTest, LogprobsAreThoseOfTheModelsOwnDistribution) {
  Request request = Greedy(Text(9, 1), 1);
  std::vector<float> logits = ToyDies::LogitsAfter(request.prompt, kVocabulary);
  const auto best = static_cast<Token>(std::max_element(logits.begin(), logits.end()) - logits.begin());
  request.sampler.logit_bias[best] = -100;
  request.logprobs = true;
  request.top_logprobs = 3;
  const TokenEvent event = Ask(Start(1), request).events.at(0);

  double sum = 0;
  for (const float logit : logits) sum += std::exp(double{logit});
  std::sort(logits.rbegin(), logits.rend());
  ASSERT_EQ(event.top_logprobs.size(), 3U);
  for (int rank = 0; rank < 3; ++rank)
    EXPECT_NEAR(event.top_logprobs[rank].logprob, logits[rank] - std::log(sum), 1e-5);
  EXPECT_EQ(event.top_logprobs[0].token, best);
  EXPECT_EQ(event.top_logprobs[1].token, event.token);
  EXPECT_EQ(event.logprob, event.top_logprobs[1].logprob);
}

TEST_F(SchedulerTest, PenaltiesSpareTheTokensTheyAreToldTo) {
  options_.spared_by_penalties = [](Token) { return true; };
  Request request = Greedy(Text(60, 1), 1);
  const std::vector<Token> unpenalised = Expected(request);
  request.sampler.presence_penalty = 50;
  request.sampler.penalty_window = 64;
  ASSERT_NE(Expected(request), unpenalised);
  EXPECT_EQ(Ask(Start(1), request).tokens, unpenalised);
}

TEST_F(SchedulerTest, APromptTakesWholeChunksAloneAndSmallOnesBesideOthersTokens) {
  Scheduler& scheduler = Start(2);
  Cached(Text(3 * kChunk + 1, 1));
  for (int i = 0; i < 3; ++i) EXPECT_EQ(engine_->calls[i].rows, kChunk);

  engine_->calls.clear();
  std::optional<Asked> late;
  Asked stream(scheduler, Greedy({1}, kContext), [&](const TokenEvent& event) {
    if (event.index == 0) late.emplace(scheduler, Greedy(Text(3 * kChunk + 1, 2), 1));
    return event.index == 0;
  });
  stream.answer.wait();
  EXPECT_EQ(late->answer.get().tokens, Expected(Greedy(Text(3 * kChunk + 1, 2), 1)));
  EXPECT_EQ(std::pair(engine_->calls.at(1).rows, engine_->calls.at(1).runs), std::pair(1 + kChunk / 4, 2));
}

TEST_F(SchedulerTest, ShortPromptsShareAStep) {
  const std::vector<Request> requests = {Greedy(Text(30, 1), 1), Greedy(Text(40, 2), 1),
                                         Greedy(Text(50, 3), 1)};
  const std::vector<Answer> answers = AskTogether(Start(3), requests);
  for (size_t i = 0; i < requests.size(); ++i) EXPECT_EQ(answers[i].tokens, Expected(requests[i]));
  EXPECT_EQ(engine_->calls.size(), 1U);
}

TEST_F(SchedulerTest, AShortPromptOvertakesALongOne) {
  Scheduler& scheduler = Start(2);
  std::optional<Asked> brief;
  size_t answered_after = 0;
  DuringCall(2, [&] {
    brief.emplace(scheduler, Greedy(Text(50, 2), 1), [&](const TokenEvent&) {
      answered_after = engine_->calls.size();
      return true;
    });
    return absl::OkStatus();
  });
  Cached(Text(20 * kChunk, 1));
  brief->answer.wait();
  EXPECT_LE(answered_after, 5U);
}

TEST_F(SchedulerTest, CancellingStopsTheWorkWithinOneCall) {
  for (const Kind kind : kKinds) {
    for (const size_t call : {2, 20}) {  // In prefill, and in decode.
      Scheduler& scheduler = Start(1, kind);
      std::vector<Asked> asked;
      DuringCall(call, [&] {
        for (const Asked& one : asked) scheduler.Cancel(one.id);
        return absl::OkStatus();
      });
      AtOnce(scheduler, [&] {
        for (int seed = 1; seed <= 2; ++seed) asked.emplace_back(scheduler, Greedy(Text(1000, seed), 100));
      });
      for (Asked& one : asked) EXPECT_EQ(one.answer.get().outcome.reason, Reason::kCancelled);
      EXPECT_EQ(engine_->calls.size(), call);
      EXPECT_GE(Cached(Text(1000, 1)), 2 * kChunk);  // A client that tries again loses nothing.
    }
  }
}

TEST_F(SchedulerTest, ShutdownEndsOpenRequestsAndRefusesNewOnes) {
  Scheduler& scheduler = Start(1);
  std::promise<void> running;
  DuringCall(3, [&] {
    running.set_value();
    while (scheduler.Submit(Greedy({1}, 1), {}).status().code() != absl::StatusCode::kUnavailable)
      std::this_thread::yield();
    return absl::OkStatus();
  });
  std::vector<Asked> asked;
  AtOnce(scheduler, [&] {
    for (int i = 0; i < 2; ++i) asked.emplace_back(scheduler, Greedy({1}, 100));
  });
  running.get_future().wait();
  scheduler.Shutdown();
  EXPECT_EQ(engine_->calls.size(), 3U);
  EXPECT_EQ(scheduler.statistics().queued + scheduler.statistics().running, 0);
  for (Asked& one : asked) EXPECT_EQ(one.answer.get().outcome.reason, Reason::kShutdown);
}

TEST_F(SchedulerTest, AFailedDieFailsEveryRequestAndBadLogitsOnlyTheirOwn) {
  Scheduler& scheduler = Start(2);
  DuringCall(2, [] { return absl::DataLossError("not numbers"); });
  EXPECT_THAT(ErrorOf(Ask(scheduler, Greedy(Text(40, 1), 9)).outcome.error), HasSubstr("not numbers"));
  EXPECT_TRUE(scheduler.failure().ok());
  EXPECT_EQ(Cached(Text(40, 1)), 0);

  DuringCall(1, [&] { return engine_->dead = absl::DeadlineExceededError("die 1 is gone"); });
  for (const Answer& answer : AskTogether(scheduler, std::vector(3, Greedy(Text(40, 2), 9)))) {
    EXPECT_EQ(answer.outcome.reason, Reason::kFailed);
    EXPECT_THAT(ErrorOf(answer.outcome.error), HasSubstr("die 1 is gone"));
  }
  EXPECT_EQ(engine_->calls.size(), 1U);
  EXPECT_EQ(scheduler.failure(), engine_->dead);
  EXPECT_TRUE(absl::IsUnavailable(Ask(scheduler, Greedy({1}, 1)).outcome.error));
}

TEST_F(SchedulerTest, RequestsThatOutgrowThePoolWaitAndKeepTheirText) {
  for (const Kind kind : kKinds) {
    for (const size_t host_bytes : {0, 1 << 20}) {
      options_.host_bytes = host_bytes;
      Scheduler& scheduler = Start(8, kind, /*pages=*/48);
      std::vector<Request> requests;
      for (int seed = 1; seed <= 10; ++seed) {
        Request& request =
            requests.emplace_back(Greedy(Text(seed == 5 ? kContext - 5 : 200, seed), seed == 5 ? 6 : 700));
        request.sampler.temperature = 1;
        request.sampler.seed = seed;
        request.cache_prompt = seed % 2 == 0;
      }
      const std::vector<Answer> answers = AskTogether(scheduler, requests);
      int tokens = 0;
      for (size_t i = 0; i < requests.size(); ++i) {
        EXPECT_EQ(answers[i].tokens, Expected(requests[i])) << answers[i].outcome.error;
        EXPECT_EQ(answers[i].outcome.cached_tokens, 0);
        tokens += answers[i].outcome.prompt_tokens + answers[i].outcome.generated_tokens - 1;
      }
      EXPECT_GT(scheduler.statistics().preemptions, 0U);
      EXPECT_EQ(scheduler.statistics().used_pages, 0);
      int rows = 0;
      for (const Call& call : engine_->calls) rows += call.rows;
      EXPECT_EQ(rows == tokens, host_bytes > 0);  // With the host's memory, nothing is computed twice.
    }
  }
}

// Prompts grow out of earlier ones, so that every path of reuse is taken.
TEST_F(SchedulerTest, MixedRequestsWithRandomCancellationsGetTheirOwnReplies) {
  for (const Kind kind : kKinds) {
    options_.host_bytes = 6 * kSnapshotBytes;
    options_.snapshot_interval = 64;
    Scheduler& scheduler = Start(4, kind, /*pages=*/14);
    std::mt19937 random(1);
    const auto below = [&](size_t limit) { return static_cast<int>(random() % limit); };
    std::vector<std::vector<Token>> texts(6, Text(100, 1));
    for (int round = 0; round < 100; ++round) {
      std::vector<Request> requests;
      std::vector<Asked> asked;
      for (int count = 1 + below(9); count > 0; --count) {
        const std::vector<Token>& earlier = texts[below(texts.size())];
        const int size = static_cast<int>(earlier.size());
        const int kept = std::clamp(size + 20 - below(size + 20) / (1 + below(4)), 1, std::min(size, 300));
        Request& request = requests.emplace_back(Greedy(
            Joined(First(earlier, kept), Text(below(3) * below(60), random())), below(12), {below(400)}));
        request.sampler.temperature = below(2);
        request.sampler.top_k = below(30);
        request.sampler.presence_penalty = below(2);
        request.sampler.seed = random();
        request.logprobs = below(4) == 0;
        asked.emplace_back(scheduler, request);
        if (below(4) == 0) scheduler.Cancel(asked[below(asked.size())].id);
      }
      for (size_t i = 0; i < asked.size(); ++i) {
        const Answer answer = asked[i].answer.get();
        const std::vector<Token> expected = Expected(requests[i]);
        const bool cancelled = answer.outcome.reason == Reason::kCancelled;
        ASSERT_EQ(answer.tokens, cancelled ? First(expected, answer.outcome.generated_tokens) : expected)
            << answer.outcome.error;
        texts[below(texts.size())] = Joined(requests[i].prompt, expected);
      }
    }
    const SchedulerStatistics statistics = scheduler.statistics();
    EXPECT_EQ(statistics.ended[static_cast<size_t>(Reason::kTokenLimit)] +
                  statistics.ended[static_cast<size_t>(Reason::kCancelled)],
              statistics.accepted);
    EXPECT_GT(statistics.cache_hits, statistics.accepted / 10);
    EXPECT_LE(statistics.snapshot_bytes, 6 * kSnapshotBytes);
  }
}

}  // namespace
}  // namespace tandem::toy
