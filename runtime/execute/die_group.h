// The dies of one engine in this process: runs each job on all of them, and shuts them down.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/mpi/ranks.h"
#include "kernels/base/watchdog.h"
#include "runtime/execute/die_runner.h"
#include "runtime/execute/executor.h"
#include "runtime/execute/workers.h"
#include "runtime/startup/dies.h"

namespace tandem {

class DieGroup final : public DieRunner {
 public:
  // All dies stop before any frees memory, since each may be reading or writing the others'.
  ~DieGroup() override;

  const EngineInfo& info() const override { return info_; }
  absl::Status failure() const override { return failure_; }
  absl::Status RunMtp(const StepPlan& step, bool follows_draft) override;
  absl::Status Copy(const Transfer& transfer) override;  // Transfer::host has only these dies' parts.
  absl::Status RollBack(int sequence, int spare_state, int rows) override;

  const Capacity& capacity() const override { return executors_[0]->program().capacity; }
  int layers() const override { return static_cast<int>(spec_.layers.size()); }
  absl::StatusOr<size_t> RunSteps(absl::Span<const StepPlan> steps, absl::FunctionRef<bool()> go_on) override;
  absl::Status RunHead(Outputs outputs) override;
  absl::Status RunMasks(Outputs outputs, Masks masks) override;
  void AddShares(size_t output, int candidates, Prediction& prediction) const override;
  absl::StatusOr<std::vector<std::vector<float>>> Hidden(absl::Span<const int> rows) override;
  std::vector<const DieLog*> Logs() const override;
  void ClearLogs() override;

  // These are about the dies of all ranks.
  const Ranks& ranks() const { return ranks_; }
  int FirstWithHead() const;
  size_t BytesOf(const Transfer& transfer, int first_die, int end_die) const;

  // Returns once all ranks have called it, however long that takes them.
  absl::Status MeetRanks() const;

  // The first die to fail releases the others from their waits, and its error is final.
  using Job = absl::FunctionRef<absl::Status(Executor& die)>;
  absl::Status OnAllDies(Job job) { return RunJobs(job, nullptr); }

 private:
  friend class Startup;

  struct Holdings {
    size_t page_bytes;
    size_t ring_page_bytes;
    size_t state_bytes;
    bool has_head;
  };

  DieGroup(ModelSpec spec, Hooks hooks) : spec_(std::move(spec)), hooks_(std::move(hooks)) {}

  absl::Status RunJobs(Job job, const Job* wait);
  absl::StatusOr<size_t> RunOverlapped(absl::Span<const StepPlan> steps, absl::FunctionRef<bool()> go_on);
  absl::StatusOr<bool> Decide(absl::FunctionRef<bool()> go_on);  // Rank 0 does, for all.
  absl::Status RunInTurn(Executor& die, const StepPlan& step, int rows_ahead);

  // First, so that it outlives all that holds something of the driver's.
  std::string last_words_;
  std::optional<Watchdog> closing_;

  ModelSpec spec_;
  const Hooks hooks_;
  EngineInfo info_;
  std::vector<Holdings> holdings_;  // Of the dies of all ranks.
  Dies dies_;
  const Ranks& ranks_ = dies_.ranks;
  std::vector<std::unique_ptr<Executor>> executors_;
  std::optional<Workers> workers_;
  absl::Status failure_;
  std::atomic<bool> releasing_ = false;
};

}  // namespace tandem
