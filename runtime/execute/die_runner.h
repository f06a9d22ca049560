// Makes predictions and traces of what dies leave behind, wherever those are.
#pragma once

#include <bitset>
#include <chrono>
#include <vector>

#include "runtime/execute/staging.h"
#include "runtime/execute/step_plan.h"
#include "runtime/trace/timeline.h"

namespace tandem {

class DieRunner : public StepRunner {
 public:
  absl::StatusOr<size_t> Run(absl::Span<const StepPlan> steps, absl::FunctionRef<bool()> go_on) final;
  absl::Status Predict(const StepPlan& step, Sink sink) final;
  void BeginTrace() final;
  const StepTrace& trace() final;

  virtual const Capacity& capacity() const = 0;
  virtual int layers() const = 0;

  // Run, without the trace. The others are as Executor's, on all dies.
  using Masks = absl::Span<const TokenMask* const>;
  virtual absl::StatusOr<size_t> RunSteps(absl::Span<const StepPlan> steps,
                                          absl::FunctionRef<bool()> go_on) = 0;
  virtual absl::Status RunHead(Outputs outputs) = 0;
  virtual absl::Status RunMasks(Outputs outputs, Masks masks) = 0;
  virtual absl::StatusOr<std::vector<std::vector<float>>> Hidden(absl::Span<const int> rows) = 0;

  // Appends each die's logits or candidates for an output of the last HeadBatch.
  virtual void AddShares(size_t output, int candidates, Prediction& prediction) const = 0;

  virtual std::vector<const DieLog*> Logs() const = 0;
  virtual void ClearLogs() = 0;

 private:
  absl::StatusOr<std::bitset<Capacity::kHeadRows>> ApplyMasks(Outputs outputs);
  absl::Status HandOutHidden(const StepPlan& step, Sink sink);
  absl::StatusOr<Prediction> Collect(size_t output, int candidates) const;

  StepTrace trace_;
  bool trace_is_due_ = false;  // It is worked out only when asked for.
  std::chrono::steady_clock::time_point began_;
};

}  // namespace tandem
