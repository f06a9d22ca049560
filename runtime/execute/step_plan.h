// One pass over the weights, as plain data, and the interface of the dies that run it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/ops.h"
#include "runtime/engine.h"
#include "runtime/store/transfer.h"

namespace tandem {

struct StepPlan {
  // Consecutive tokens of one sequence.
  struct Run {
    int sequence;
    int position;
    absl::Span<const Token> tokens;
    absl::Span<const int32_t> pages;  // The sequence's, up to that of the last token.
    bool has_drafts = false;
  };

  // A row whose prediction is wanted.
  struct Output {
    int row;
    int candidates;  // Or Engine::kAllLogits.
    absl::Span<const LogitAdjustment> adjustments = {};
    const FutureMask* mask = nullptr;
  };

  std::vector<Run> runs;        // Of different sequences.
  std::vector<Output> outputs;  // In order of row.
  std::vector<int> hidden;      // Other rows, in order, whose hidden states are wanted.
  int rows = 0;                 // The tokens of all runs.

  void Add(const Run& run) {
    runs.push_back(run);
    rows += static_cast<int>(run.tokens.size());
  }

  bool has_results() const { return !outputs.empty() || !hidden.empty(); }
  bool is_short() const { return rows <= kMaxBatchRows; }

  // Whether it has only replies, and perhaps their drafts.
  bool is_reply() const {
    return is_short() && outputs.size() >= runs.size() &&
           std::all_of(runs.begin(), runs.end(),
                       [](const Run& run) { return run.has_drafts || run.tokens.size() == 1; });
  }

  // Whether Program::decode serves it.
  bool is_decode() const {
    return is_short() && runs.size() == static_cast<size_t>(rows) && outputs.size() == runs.size();
  }
};

// After an error, which names its die, every call returns that error.
class StepRunner : public Mover {
 public:
  using Sink = absl::FunctionRef<absl::Status(Prediction prediction)>;

  virtual const EngineInfo& info() const = 0;
  virtual absl::Status failure() const = 0;

  // Runs the steps in order; only the last may have results. Before each but the first it asks `go_on`, on
  // the caller's thread, and all dies stop at the same step. Returns how many have run.
  virtual absl::StatusOr<size_t> Run(absl::Span<const StepPlan> steps, absl::FunctionRef<bool()> go_on) = 0;

  // Runs the MTP block instead of the model, for a step of one row. That follows the block's last draft,
  // or else the tokens that the sequence holds. Only under Draft::kMtp.
  virtual absl::Status RunMtp(const StepPlan& /*step*/, bool /*follows_draft*/) {
    return absl::UnimplementedError("these dies have no MTP block");
  }

  // Hands out the predictions of the step that ran last, in order, and then its hidden states. Logits that
  // are not numbers, or the sink's error, end only this call.
  virtual absl::Status Predict(const StepPlan& step, Sink sink) = 0;

  // The trace covers the steps since BeginTrace.
  virtual void BeginTrace() = 0;
  virtual const StepTrace& trace() = 0;
};

}  // namespace tandem
