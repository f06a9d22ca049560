// The dies of one engine: runs each job on all of them, and shuts them down.
#pragma once

#include <bitset>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/base/watchdog.h"
#include "runtime/execute/executor.h"
#include "runtime/execute/step_plan.h"
#include "runtime/execute/workers.h"
#include "runtime/startup/dies.h"

namespace tandem {

class DieGroup final : public StepRunner {
 public:
  // All dies stop before any frees memory, since each may be reading or writing the others'.
  ~DieGroup() override;

  const EngineInfo& info() const override { return info_; }
  absl::Status failure() const override { return failure_; }
  absl::StatusOr<size_t> Run(absl::Span<const StepPlan> steps, absl::FunctionRef<bool()> go_on) override;
  absl::Status RunMtp(const StepPlan& step, bool follows_draft) override;
  absl::Status Predict(const StepPlan& step, Sink sink) override;
  absl::Status Copy(const Transfer& transfer) override;
  absl::Status RollBack(int sequence, int spare_state, int rows) override;
  void BeginTrace() override;
  const StepTrace& trace() override;

  // The first die to fail releases the others from their waits, and its error is final.
  using Job = absl::FunctionRef<absl::Status(Executor& die)>;
  absl::Status OnAllDies(Job job) { return RunJobs(job, nullptr); }

 private:
  friend class Startup;

  DieGroup(ModelSpec spec, Hooks hooks) : spec_(std::move(spec)), hooks_(std::move(hooks)) {}

  absl::Status RunJobs(Job job, const Job* wait);
  absl::StatusOr<size_t> RunOverlapped(absl::Span<const StepPlan> steps, absl::FunctionRef<bool()> go_on);
  absl::StatusOr<std::bitset<Capacity::kHeadRows>> ApplyMasks(Outputs outputs);
  absl::Status HandOutHidden(const StepPlan& step, Sink sink);
  absl::StatusOr<Prediction> Collect(size_t output, int candidates) const;

  // First, so that it outlives all that holds something of the driver's.
  std::string last_words_;
  std::optional<Watchdog> closing_;

  ModelSpec spec_;
  const Hooks hooks_;
  EngineInfo info_;
  Dies dies_;
  std::vector<std::unique_ptr<Executor>> executors_;
  std::optional<Workers> workers_;
  absl::Status failure_;

  StepTrace trace_;
  bool trace_is_due_ = false;  // It is worked out only when asked for.
  std::chrono::steady_clock::time_point began_;
};

}  // namespace tandem
