// What the scheduler reuses of earlier requests, what it keeps, and what that may not reveal.
#include <vector>

#include "tests/runtime/toy_scheduler.h"
#include "tests/support/status_matchers.h"

namespace tandem::toy {
namespace {

TEST_F(SchedulerTest, ChatsShareTheirSystemMessage) {
  for (const Kind kind : kKinds) {
    Start(3, kind);
    const std::vector<Token> a = Joined(Text(1000, 1), Joined({1}, Text(99, 2)));
    const std::vector<Token> b = Joined(Text(1000, 1), Joined({2}, Text(99, 3)));
    EXPECT_EQ(Cached(a, {1000, 1095}), 0);
    EXPECT_EQ(Cached(b, {1000, 1095}), 1000);
    EXPECT_EQ(Cached(Text(30, 4)), 0);
    EXPECT_EQ(Cached(a, {1000, 1095}), kind == kDense ? 1099 : 1095);
    for (const auto& chat : {a, b}) EXPECT_GE(Cached(Joined(First(chat, 1095), Text(50, 5))), 1095);
    EXPECT_EQ(scheduler_->statistics().cache_hits, 4U);
  }
}

TEST_F(SchedulerTest, APromptGainsFromOneThatCameWithIt) {
  for (const Kind kind : kKinds) {
    const Request request = Greedy(Text(100, 1), 3);
    const std::vector<Answer> answers = AskTogether(Start(2, kind), {request, request});
    EXPECT_GE(answers[1].outcome.cached_tokens, kind == kDense ? 99 : 64);
    EXPECT_EQ(answers[1].tokens, Expected(request));
  }
}

TEST_F(SchedulerTest, RecurrentStateResumesFromItsEndAnIntervalOrABranch) {
  options_.snapshot_interval = 500;
  Start(1, kHybrid);
  const std::vector<Token> text = Text(1900, 1);
  const auto branch = [&](int at, Token token) { return Joined(First(text, at), std::vector(100, token)); };
  Cached(text);
  EXPECT_EQ(Cached(Joined(text, Expected(Greedy(text, 20)))), 1904);
  EXPECT_EQ(Cached(branch(1300, (text[1300] + 1) % kVocabulary)), 1000);
  EXPECT_EQ(Cached(branch(1300, (text[1300] + 2) % kVocabulary)), 1280);
}

// Each guess is sent twice, since the first may leave a snapshot behind, and then pushed out by other text.
TEST_F(SchedulerTest, ReuseDoesNotTellARightGuessOfATokenFromAWrongOne) {
  const std::vector<Token> held = Text(400, 1);
  for (const Kind kind : kKinds) {
    for (const int known : {10, 200, 290, 398}) {
      const auto seen = [&](Token guess) {
        Start(3, kind);
        Cached(held, {150, 390});
        const std::vector<Token> probe = Joined(First(held, known), Joined({guess}, Text(40, 2)));
        std::vector<int> counts = {Cached(probe, {known + 1}), Cached(probe, {known + 1})};
        for (const int seed : {3, 4}) {
          Cached(held, {150, 390});
          Cached(Text(30, seed));
        }
        counts.push_back(Cached(probe, {known + 1}));
        return counts;
      };
      EXPECT_EQ(seen(held[known]), seen((held[known] + 1) % kVocabulary)) << int{kind} << " " << known;
    }
  }
}

// The guesser leaves a text that ends in its guess, and short ones in the other sequences. Then the other
// client's prompt runs, and perhaps enough text to push out whatever that has not used.
TEST_F(SchedulerTest, APromptLeavesARightGuessOfItsNextTokenAsItLeavesAWrongOne) {
  const std::vector<Token> secret = Text(400, 1);
  for (const Kind kind : kKinds) {
    for (const size_t host_bytes : {0, 1 << 20}) {
      options_.host_bytes = host_bytes;
      for (const int known : {10, 40, 200, 290}) {
        for (const auto& [reply, others] : {std::pair(1, 0), {2, 0}, {1, 30}}) {
          const auto seen = [&, reply = reply, others = others](Token guess) {
            Scheduler& scheduler = Start(3, kind, /*pages=*/48);
            const std::vector<Token> left[] = {Joined(First(secret, known), {guess}), Text(5, 2), Text(5, 3)};
            for (const auto& text : left) Ask(scheduler, Greedy(text, reply));
            Cached(secret, {390});
            for (int other = 0; other < others; ++other) {
              Cached(Text(200, 10 + other));
              Cached(secret, {390});
            }
            std::vector<int> counts;
            for (const auto& text : left)
              counts.push_back(Cached(Joined(text, {(secret[known + 1] + 1) % kVocabulary})));
            return counts;
          };
          EXPECT_EQ(seen(secret[known]), seen((secret[known] + 1) % kVocabulary))
              << int{kind} << " " << host_bytes << " " << known << " " << reply << " " << others;
        }
      }
    }
  }
}

TEST_F(SchedulerTest, GoingOnFromAReplyCopiesItsStateAndLastPageOnceAndOnlyIfThereIsRoom) {
  const std::vector<Token> text = Text(80, 1);
  const std::vector<Token> next = Joined(text, Expected(Greedy(text, 20)));
  Start(2, kHybrid);
  Cached(text);
  const int before = engine_->copies;
  EXPECT_EQ(Cached(next), 84);
  EXPECT_EQ(engine_->copies - before, 2);

  options_.host_bytes = 0;
  Start(2, kHybrid);
  Cached(text);
  EXPECT_EQ(Cached(next), 0);
  EXPECT_EQ(Cached(First(next, 85)), 84);
}

TEST_F(SchedulerTest, ASaltKeepsPromptsApartAndAPromptMayRefuseReuse) {
  for (const Kind kind : kKinds) {
    for (const int sequences : {1, 3}) {
      Scheduler& scheduler = Start(sequences, kind);
      const auto cached = [&](const char* salt, bool reuse) {
        Request request = Greedy(Text(200, 1), 3, {190});
        request.cache_salt = salt;
        request.cache_prompt = reuse;
        const Answer answer = Ask(scheduler, request);
        EXPECT_EQ(answer.tokens, Expected(request));
        return answer.outcome.cached_tokens;
      };
      for (const char* salt : {"", "a", "b"}) {
        EXPECT_EQ(cached(salt, true), 0);
        EXPECT_GE(cached(salt, true), 190);
        EXPECT_EQ(cached(salt, false), 0);
      }
    }
  }
}

TEST_F(SchedulerTest, HostMemoryIsBoundedAndALongPromptLeavesOthersTheirStates) {
  options_.host_bytes = 4 * kSnapshotBytes;
  options_.snapshot_interval = 100;
  Start(2, kHybrid);
  Cached(Text(60, 1), {55});
  Cached(Text(2000, 2));
  EXPECT_EQ(scheduler_->statistics().host_bytes, 4 * kSnapshotBytes);
  EXPECT_EQ(Cached(Text(60, 1), {55}), 55);
  EXPECT_EQ(Cached(Text(2000, 2)), 1984);

  options_.host_bytes = kSnapshotBytes - 1;
  Start(1, kHybrid);
  Cached(Text(60, 1), {55});
  EXPECT_EQ(Cached(Text(60, 1), {55}), 0);
}

// As under a template that drops the thinking: the next turn parts from this one where its reply began.
class ToyChat {
 public:
  ToyChat(int seed, int first_message)
      : seed_(100 * seed), text_(Joined(Text(100, 0), Text(first_message, seed))) {}

  Outcome Turn(Scheduler& scheduler, int reply = 40) {
    const Request request = Greedy(Joined(text_, {1, 2, 3}), reply, {100, static_cast<int>(text_.size())});
    const Answer answer = Ask(scheduler, request);
    EXPECT_EQ(answer.tokens, Expected(request)) << answer.outcome.error;
    text_ = Joined(text_, Joined({4}, Text(40, ++seed_)));
    return answer.outcome;
  }

 private:
  int seed_;
  std::vector<Token> text_;
};

// The pool holds a third of them, and the host the rest, with fewer than two states for each.
TEST_F(SchedulerTest, TwelveChatsThatTakeTurnsReuseAllButTheirNewTokens) {
  for (const Kind kind : kKinds) {
    options_.host_bytes = 200 * ToyDies::kPageBytes + (kind == kDense ? 0 : 20 * kSnapshotBytes);
    Scheduler& scheduler = Start(4, kind, /*pages=*/64);
    std::vector<ToyChat> chats;
    for (int seed = 1; seed <= 12; ++seed) chats.emplace_back(seed, 700).Turn(scheduler);
    for (int round = 0; round < 8; ++round) {
      for (ToyChat& chat : chats) {
        const Outcome outcome = chat.Turn(scheduler);
        ASSERT_EQ(outcome.prompt_tokens - outcome.cached_tokens, 44) << int{kind} << " " << round;
      }
    }
    EXPECT_LE(scheduler.statistics().host_bytes, options_.host_bytes);
  }
}

TEST_F(SchedulerTest, SixteenWindowsOnTheHostAreEnoughForTwelveLongChats) {
  constexpr int kWindowPages = 16;
  options_.host_bytes = ToyDies::kPageBytes * 16 * (kWindowPages + 1);
  Scheduler& scheduler = Start(4, kWindowed, /*pages=*/2000, kWindowPages * kPageTokens);
  std::vector<ToyChat> chats;
  for (int seed = 1; seed <= 12; ++seed) chats.emplace_back(seed, 2300).Turn(scheduler);
  for (int round = 0; round < 6; ++round) {
    for (ToyChat& chat : chats) {
      const Outcome outcome = chat.Turn(scheduler);
      ASSERT_EQ(outcome.prompt_tokens - outcome.cached_tokens, 44) << round;
    }
  }
  EXPECT_LE(scheduler.statistics().host_bytes, options_.host_bytes);
}

TEST_F(SchedulerTest, SnapshotsTakeOnlyTheirWindowsAndShareThePagesOfThose) {
  constexpr int kWindow = 16 * kPageTokens;
  Scheduler& scheduler = Start(1, kWindowed, /*pages=*/200, kWindow);
  Cached(Text(100, 1), {90});
  EXPECT_EQ(scheduler.statistics().snapshot_bytes, 2 * ToyDies::kPageBytes);

  ToyChat chat(1, 2100);
  chat.Turn(scheduler);
  for (int turn = 0; turn < 8; ++turn) {
    const int before = engine_->saved_ring_pages;
    const Outcome outcome = chat.Turn(scheduler);
    EXPECT_EQ(outcome.prompt_tokens - outcome.cached_tokens, 44);
    EXPECT_LE(engine_->saved_ring_pages - before, 4);  // Two for its reply, and two for its message.
  }
  EXPECT_EQ(scheduler.statistics().host_bytes, engine_->saved_ring_pages * ToyDies::kPageBytes);
}

TEST_F(SchedulerTest, TheStatesAfterLongThoughtsDoNotDisplaceThoseThatChatsResumeFrom) {
  options_.host_bytes = 16 * kSnapshotBytes;
  Scheduler& scheduler = Start(4, kHybrid, /*pages=*/2000);
  std::vector<ToyChat> chats;
  for (int seed = 1; seed <= 12; ++seed) chats.emplace_back(seed, 330).Turn(scheduler, 700);
  for (int round = 0; round < 3; ++round) {
    for (ToyChat& chat : chats) {
      const Outcome outcome = chat.Turn(scheduler, 700);
      ASSERT_EQ(outcome.prompt_tokens - outcome.cached_tokens, 44) << round;
    }
  }
}

TEST_F(SchedulerTest, QuestionsThatComeTogetherComputeTheirDocumentOnce) {
  for (const Kind kind : kKinds) {
    std::vector<Request> requests;
    for (int seed = 2; seed < 6; ++seed)
      requests.push_back(Greedy(Joined(Text(1000, 1), Text(100, seed)), 3));
    const std::vector<Answer> answers = AskTogether(Start(4, kind), requests);
    for (size_t i = 0; i < requests.size(); ++i) {
      EXPECT_EQ(answers[i].tokens, Expected(requests[i]));
      EXPECT_EQ(answers[i].outcome.cached_tokens, i == 0 ? 0 : 960);
    }
  }
}

TEST_F(SchedulerTest, ARawPromptThatCameTwiceIsReusedOnlyByPagesOrWhole) {
  const std::vector<Token> held = Text(210, 1);
  for (const Kind kind : kKinds) {
    for (int known = 192; known < 210; ++known) {
      Start(2, kind);
      for (int time = 0; time < 2; ++time) Cached(held);
      EXPECT_EQ(Cached(Joined(First(held, known), {(held[known] + 1) % kVocabulary, 1})), 192) << known;
    }
  }
}

TEST_F(SchedulerTest, SideRequestsAndAnotherChatsTurnsDoNotEvictALongChat) {
  for (const Kind kind : kKinds) {
    options_.host_bytes = kind == kDense ? 0 : 4 * kSnapshotBytes;
    Scheduler& scheduler = Start(4, kind, /*pages=*/56);
    ToyChat chat(1, 2600);
    ToyChat other(2, 200);
    chat.Turn(scheduler);
    for (int turn = 0; turn < 4; ++turn) {
      other.Turn(scheduler);
      Cached(Text(40, 10 + turn));
    }
    EXPECT_GT(chat.Turn(scheduler).cached_tokens, 2600) << int{kind};
  }
}

}  // namespace
}  // namespace tandem::toy
