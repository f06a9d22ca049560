// A scheduler over toy dies, which show every step and whose logits depend on every token.
#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "tests/runtime/scheduler_client.h"
#include "tests/support/toy_dies.h"
#include "tools/convert/tiny_model.h"

namespace tandem::toy {

inline constexpr int kVocabulary = 50;
inline constexpr int kChunk = 128;
inline constexpr int kContext = 3000;
inline constexpr size_t kSnapshotBytes = ToyDies::kStateBytes;

// What a request must get, whatever else the scheduler does.
inline std::vector<Token> Expected(const Request& request) {
  Sampler sampler = Sampler::Create(request.sampler, kVocabulary).value();
  sampler.Observe(request.prompt);
  std::vector<Token> text = request.prompt;
  for (int count = 0; count < request.max_tokens; ++count)
    text.push_back(sampler.Sample({{}, ToyDies::LogitsAfter(text, kVocabulary)}));
  return {text.end() - request.max_tokens, text.end()};
}

inline std::vector<Token> Text(int count, uint64_t seed) { return RandomTokens(count, kVocabulary, seed); }

using Call = ToyDies::Call;

enum Kind : uint8_t { kDense, kHybrid, kWindowed };
inline constexpr Kind kKinds[] = {kDense, kHybrid, kWindowed};

class SchedulerTest : public testing::Test {
 protected:
  Scheduler& Start(int sequences, Kind kind = kDense, int pages = 0, int window = 129) {
    const EngineInfo info = ToyDies::Describe(sequences, kContext, kChunk, kind == kHybrid, pages);
    ToyEngine toy(kind == kWindowed ? ToyDies::WithRings(info, window) : info);
    engine_ = toy.dies;
    scheduler_ = Scheduler::Start(std::move(toy.engine), options_).value();
    return *scheduler_;
  }

  // Also checks the reply.
  int Cached(const std::vector<Token>& prompt, const std::vector<int>& snapshot_at = {}) {
    const Request request = Greedy(prompt, 5, snapshot_at);
    const Answer answer = Ask(*scheduler_, request);
    EXPECT_EQ(answer.tokens, Expected(request)) << answer.outcome.error;
    return answer.outcome.cached_tokens;
  }

  void DuringCall(size_t number, const std::function<absl::Status()>& action) {
    engine_->calls.clear();
    engine_->during_step = [this, number, action](const StepPlan&) {
      return engine_->calls.size() == number ? action() : absl::OkStatus();
    };
  }

  SchedulerOptions options_;
  ToyDies* engine_ = nullptr;
  std::unique_ptr<Scheduler> scheduler_;
};

}  // namespace tandem::toy
