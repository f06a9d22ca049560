// Stands in for an engine's dies. Its pages and states are real, so logits come out right only if the store
// has put every token where it belongs.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/engine_internals.h"

namespace tandem {

class ToyDies : public StepRunner {
 public:
  static constexpr size_t kPageBytes = sizeof(Token) * kPageTokens;
  static constexpr size_t kStateBytes = 1000;

  // With room for a whole context in each sequence, unless `pages` says otherwise.
  static EngineInfo Describe(int sequences, int context, int chunk, bool hybrid, int pages = 0);

  // The same with windowed layers too, in rings whose pages take kPageBytes.
  static EngineInfo WithRings(EngineInfo info, int window);

  // What the model expects after `tokens`.
  static std::vector<float> LogitsAfter(absl::Span<const Token> tokens, int vocabulary);

  explicit ToyDies(EngineInfo info);

  const EngineInfo& info() const override { return info_; }
  absl::Status failure() const override { return dead; }
  absl::StatusOr<size_t> Run(absl::Span<const StepPlan> steps, absl::FunctionRef<bool()> go_on) override;
  absl::Status Predict(const StepPlan& step, Sink sink) override;
  absl::Status Copy(const Transfer& transfer) override;
  absl::Status RollBack(int sequence, int spare_state, int rows) override;
  void BeginTrace() override {}
  const StepTrace& trace() override { return trace_; }

  struct Call {
    int rows;
    int runs;
    int all_logits;  // Outputs that asked for them.

    bool prefills() const { return rows > runs; }
  };

  // A test may use these while no request is open, and on the scheduler's thread.
  std::vector<Call> calls;
  int copies = 0;
  int saved_ring_pages = 0;
  std::function<absl::Status(const StepPlan&)> during_step;
  std::function<Token()> script;  // If set, it gives each best token.
  absl::Status dead;

 private:
  void RunOne(const StepPlan::Run& run);

  EngineInfo info_;
  StepTrace trace_;
  std::vector<Token> pool_;
  std::vector<uint32_t> states_;
  std::vector<uint32_t> rings_;  // The hash of all tokens up to each position.
  std::vector<uint32_t> rows_;   // The hash of all tokens up to each row of the last step.
  std::map<int, std::pair<int, std::vector<Token>>> drafted_;  // Its runs with drafts: position and tokens.
};

// An engine over such dies, which it owns.
struct ToyEngine {
  explicit ToyEngine(const EngineInfo& info) : dies(new ToyDies(info)) {}

  ToyDies* dies;
  std::unique_ptr<Engine> engine = EngineInternals::Over(std::unique_ptr<StepRunner>(dies));
};

}  // namespace tandem
