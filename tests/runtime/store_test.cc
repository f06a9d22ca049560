// The store against a naive model, which remembers every text for ever.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>
#include <string>

#include "kernels/base/arithmetic.h"
#include "runtime/store/sequence_store.h"
#include "tests/support/status_matchers.h"
#include "tests/support/toy_dies.h"

namespace tandem {
namespace {

struct StoreCase {
  bool hybrid;
  int pages;
  size_t host_bytes;
  bool forgets;  // It is too small for all texts.
  int window = 0;

  bool has_states() const { return hybrid || window > 0; }
};

class StoreTrial {
 public:
  static constexpr int kSequences = 4;
  static constexpr int kContext = 400;

  StoreTrial(const StoreCase& test, int seed) : test_(test), toy_(Describe(test)), random_(seed) {
    store_.SetLimits(test.host_bytes, 128);
    texts_.emplace_back();
  }

  void Act() {
    auto open = open_.begin();
    if (!open_.empty()) std::advance(open, Below(open_.size()));
    const int action = open_.empty() ? 0 : Below(10);
    if (action < 3) {
      Admit();
    } else if (action < 8) {
      Advance(open->first, open->second);
    } else {
      End(open->first, /*failed=*/test_.forgets && Below(8) == 0);
    }
    ASSERT_LE(store_.cache().host_bytes(), test_.host_bytes);
    ASSERT_LE(store_.cache().snapshot_bytes(), store_.cache().host_bytes());
  }

  void Finish() {
    while (!open_.empty()) End(open_.begin()->first, /*failed=*/false);
    EXPECT_EQ(store_.cache().available(), test_.pages);
  }

  int reused = 0;
  int refused = 0;

 private:
  struct Text {
    std::vector<Token> tokens;  // Computed.
    std::string salt;
    std::set<int> ends;
    std::set<int> states;  // That are sure to have been saved.
  };
  struct Request {
    size_t text;
    std::vector<Token> prompt;
    std::set<int> ends;
    int asked;
    int reused;
  };

  static EngineInfo Describe(const StoreCase& test) {
    EngineInfo info = ToyDies::Describe(kSequences, kContext, 100, test.hybrid, test.pages);
    info.config.draft = Draft::kLookup;
    return test.window > 0 ? ToyDies::WithRings(info, test.window) : info;
  }

  int Below(size_t limit) { return static_cast<int>(random_() % limit); }

  // Few kinds of token, so that texts meet by chance too.
  void Grow(std::vector<Token>& tokens, int count) {
    while (count-- > 0) tokens.push_back(Below(2));
  }

  // The least and the most that may be reused.
  std::pair<int, int> Bounds(const std::vector<Token>& prompt, const std::string& salt) const {
    int least = 0;
    int most = 0;
    const int limit = static_cast<int>(prompt.size()) - 1;
    for (const Text& text : texts_) {
      if (text.salt != salt) continue;
      const int same = static_cast<int>(
          std::mismatch(prompt.begin(), prompt.end(), text.tokens.begin(), text.tokens.end()).first -
          prompt.begin());
      most = std::max(most, test_.has_states() ? same : same / kPageTokens * kPageTokens);
      for (const int end : text.ends) most = std::max(most, end <= same ? end : 0);
      for (const int state : text.states) least = std::max(least, state <= std::min(same, limit) ? state : 0);
    }
    most = std::min(most, limit);
    return {test_.forgets ? 0 : (test_.has_states() ? least : most), most};
  }

  void Admit() {
    std::vector<Token> prompt = texts_[Below(texts_.size())].tokens;
    prompt.resize(std::min<size_t>(Below(2) == 0 ? prompt.size() : Below(prompt.size() + 1), 280));
    const int more[] = {0, 1, Below(100), Below(100)};  // One, as after preemption.
    Grow(prompt, prompt.empty() ? 1 + Below(200) : more[Below(4)]);
    const int size = static_cast<int>(prompt.size());
    const int asked = 1 + Below(size);
    const std::string salt = Below(8) == 0 ? "other" : "";
    const bool reuse = Below(8) > 0;
    const auto [least, most] = reuse ? Bounds(prompt, salt) : std::pair(0, 0);
    ASSERT_OK_AND_ASSIGN(const std::optional<int> sequence, store_.Open({prompt, {&asked, 1}, salt, reuse}));
    if (!sequence) {
      // Even if it shared nothing, a prompt needs only its pages, one to copy, and one for each other
      // sequence.
      int pages = CeilDiv(size, kPageTokens) + 1;
      for (const auto& [other, request] : open_) pages += static_cast<int>(store_.Pages(other).size()) + 1;
      ASSERT_TRUE(open_.size() == kSequences || pages > test_.pages);
      refused += open_.size() < kSequences ? 1 : 0;
      return;
    }
    const int held = store_.Length(*sequence);
    ASSERT_GE(held, least);
    ASSERT_LE(held, most);
    reused += held;
    ASSERT_TRUE(open_.emplace(*sequence, Request{texts_.size(), prompt, {asked, size}, asked, held}).second);
    texts_.push_back({{prompt.begin(), prompt.begin() + held}, salt, {}, {}});
  }

  void Advance(int sequence, Request& request) {
    Text& text = texts_[request.text];
    const int held = static_cast<int>(text.tokens.size());
    if (held == static_cast<int>(request.prompt.size()))
      Grow(request.prompt, std::min(1 + Below(40), kContext - held));
    const int count = std::min({1 + Below(150), static_cast<int>(request.prompt.size()) - held,
                                store_.NextSnapshot(sequence) - held});
    if (count == 0) return;
    const bool fits = store_.MissingPages(sequence, held + count) <= store_.cache().available();
    if (fits && count < kMaxBatchRows && held + kMaxBatchRows <= kContext &&
        store_.MissingPages(sequence, held + kMaxBatchRows) <= store_.cache().available()) {
      ASSERT_NO_FATAL_FAILURE(AdvanceWithWrongDrafts(sequence, request, count));
      return NoteAdvance(request, count);
    }
    const auto next = toy_.engine->Prefill(sequence, {&request.prompt[held], static_cast<size_t>(count)},
                                           Engine::kAllLogits);
    ASSERT_EQ(next.status().code(), fits ? absl::StatusCode::kOk : absl::StatusCode::kResourceExhausted);
    if (!fits) return;
    NoteAdvance(request, count);
    ASSERT_EQ(next->logits, ToyDies::LogitsAfter(text.tokens, toy_.engine->info().vocabulary));
  }

  // They fill a short step, and leave their keys behind.
  void AdvanceWithWrongDrafts(int sequence, const Request& request, int count) {
    const absl::Span<const Token> text =
        absl::MakeSpan(request.prompt).first(store_.Length(sequence) + count);
    std::vector<Token> tokens(text.end() - count, text.end());
    tokens.resize(kMaxBatchRows, 2);
    Engine::Run run = {sequence, tokens, Engine::Predict::kAfterLast, Engine::kAllLogits};
    run.drafts = kMaxBatchRows - count;
    std::vector<std::vector<float>> logits;
    ASSERT_OK(toy_.engine->Step({run}, [&](size_t, const Prediction& prediction) {
      logits.push_back(prediction.logits);
      return absl::OkStatus();
    }));
    ASSERT_OK(toy_.engine->Accept(sequence, 0));
    ASSERT_EQ(logits.at(0), ToyDies::LogitsAfter(text, toy_.engine->info().vocabulary));
  }

  void NoteAdvance(const Request& request, int count) {
    Text& text = texts_[request.text];
    const int held = static_cast<int>(text.tokens.size());
    text.tokens.assign(request.prompt.begin(), request.prompt.begin() + held + count);
    text.ends.insert(request.ends.upper_bound(held), request.ends.upper_bound(held + count));
    if (request.asked == held + count && request.asked >= 16 && request.asked < *request.ends.rbegin())
      text.states.insert(request.asked);
  }

  void End(int sequence, bool failed) {
    Text& text = texts_[open_.at(sequence).text];
    if (store_.Length(sequence) > open_.at(sequence).reused)
      text.ends.insert(static_cast<int>(text.tokens.size()));
    failed ? store_.Truncate(sequence, 0) : store_.Close(sequence, /*finished=*/Below(2) == 0);
    open_.erase(sequence);
  }

  const StoreCase test_;
  ToyEngine toy_;
  SequenceStore& store_ = EngineInternals::StoreOf(*toy_.engine);
  std::mt19937 random_;
  std::vector<Text> texts_;
  std::map<int, Request> open_;
};

TEST(StoreTest, RandomAdmissionCancellingEvictionAndReuseAgreeWithANaiveModel) {
  // With a chunk, that window leaves nothing of a ring to spare.
  for (const auto& [hybrid, window] : {std::pair(false, 0), {true, 0}, {false, 93}, {true, 93}}) {
    const StoreCase cases[] = {{hybrid, 4000, 1 << 30, false, window},
                               {hybrid, 12, 1 << 30, false, window},
                               {hybrid, 12, 5000, true, window},
                               {hybrid, 8, 0, true, window}};
    for (const StoreCase& test : cases) {
      int reused = 0;
      int refused = 0;
      for (int seed = 1; seed <= 6; ++seed) {
        SCOPED_TRACE(testing::Message() << hybrid << " " << window << " " << test.pages << " "
                                        << test.host_bytes << " " << seed);
        StoreTrial trial(test, seed);
        for (int action = 0; action < 1000; ++action) ASSERT_NO_FATAL_FAILURE(trial.Act());
        trial.Finish();
        reused += trial.reused;
        refused += trial.refused;
      }
      EXPECT_GT(reused, 0);
      EXPECT_EQ(refused > 0, test.pages < 100);
    }
  }
}

TEST(StoreTest, ARingGoesBackByAChunkAtLeastAndNeverToAWindowThatItHasLost) {
  constexpr int kChunk = 100;
  constexpr int kContext = 2000;
  const ToyEngine toy(ToyDies::WithRings(ToyDies::Describe(1, kContext, kChunk, /*hybrid=*/false), 93));
  Engine& engine = *toy.engine;
  std::mt19937 random(1);
  std::vector<Token> text;
  int greatest = 0;
  int emptied = 0;
  for (int round = 0; round < 1000; ++round) {
    const int held = engine.Length(0);
    const int length = std::min(kContext, held + 1 + static_cast<int>(random() % 300));
    for (text.resize(held); static_cast<int>(text.size()) < length;)
      text.push_back(static_cast<Token>(random() % 50));
    ASSERT_OK_AND_ASSIGN(const Prediction next,
                         engine.Prefill(0, absl::MakeSpan(text).subspan(held), Engine::kAllLogits));
    ASSERT_EQ(next.logits, ToyDies::LogitsAfter(text, 50)) << round;
    greatest = std::max(greatest, length);
    const int wanted = std::max(0, length - 1 - static_cast<int>(random() % 180));
    const int left = engine.Truncate(0, wanted);
    ASSERT_TRUE(left == wanted || (left == 0 && wanted < greatest - kChunk)) << round;
    emptied += left < wanted ? 1 : 0;
    if (left == 0) greatest = 0;
  }
  EXPECT_GT(emptied, 0);
}

}  // namespace
}  // namespace tandem
