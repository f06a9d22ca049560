// Replays one die's Program on its backend. It knows nothing of schemes or architectures.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "absl/time/time.h"
#include "absl/types/span.h"
#include "comm/transport.h"
#include "kernels/backend.h"
#include "kernels/base/signal.h"
#include "runtime/execute/host_experts.h"
#include "runtime/execute/staging.h"
#include "runtime/execute/step_plan.h"
#include "runtime/execute/time_limits.h"
#include "runtime/plan/fragments.h"
#include "runtime/plan/program.h"
#include "runtime/startup/hooks.h"
#include "runtime/trace/recorder.h"

namespace tandem {

// Used by one thread at a time, with the die bound. Calls that run something return once the die has
// finished, but for the MTP block's part of a short step.
class Executor {
 public:
  Executor(const ModelSpec& spec, const RunConfig& config, const Hooks& hooks, int index, Backend& backend);

  void Connect(std::unique_ptr<Transport> transport);
  absl::Status Allocate(const Regions<size_t>& bytes, size_t paged_bytes);
  Regions<std::byte*> addresses() const;
  void Assign(Program program) { program_ = std::move(program); }

  // After the last Assign.
  absl::Status Prepare();

  // Runs the step's ops without their exchanges, only so that their kernels are loaded.
  absl::Status Rehearse(const StepPlan& step);

  // Likewise the head, for every number of rows that a step with drafts can have. It follows Rehearse.
  absl::Status RehearseHead();

  // Records the graphs of all short steps, once their kernels have run.
  absl::Status Capture();

  // The step, and the head for its first HeadBatch. `rows_ahead` is as in Step.
  absl::Status Run(const StepPlan& step, int rows_ahead = 0);

  // Run in two parts, of which the first only queues the work on a GPU, unless the host has a part in it.
  absl::Status Launch(const StepPlan& step);
  absl::Status Wait();

  // As StepRunner's.
  absl::Status RunMtp(const StepPlan& step, bool follows_draft);
  absl::Status RollBack(int sequence, int spare_state, int rows);

  // The head for a further HeadBatch of the last step.
  absl::Status RunHead(Outputs outputs);

  // Queues a second choice of candidates for the last HeadBatch, under these masks, one for each output or
  // null. Copies the logits that `outputs` want.
  absl::Status LaunchMasks(Outputs outputs, absl::Span<const TokenMask* const> masks);

  // Results for the last HeadBatch, in this die's share of the vocabulary.
  absl::Span<const Candidate> Candidates(size_t output) const;
  absl::Span<const float> Logits(size_t output) const;

  // The last step's residual in these ascending rows, after the final norm. For a die with the head.
  absl::StatusOr<std::vector<std::vector<float>>> Hidden(absl::Span<const int> rows);

  // Transfer::host is this die's part.
  absl::Status Copy(const Transfer& transfer);

  // Waits for the die's queued work, for as long as a step of `rows` may take, but not for what
  // `enqueue_unawaited` adds to it.
  absl::Status Finish(int rows = 1, const std::function<absl::Status()>& enqueue_unawaited = nullptr);

  // Returns once `earlier` has finished the step that this die runs next, or has been aborted. It needs no
  // deadline, since that step has one.
  void WaitBehind(Executor& earlier) const;

  // For other dies' threads: returns once `ready`, of which this die's thread has told with Announce, or
  // once this die has been aborted.
  void Await(absl::FunctionRef<bool()> ready) {
    changed_.Await([&] { return ready() || aborted_; });
  }
  void Announce() { changed_.Notify(); }

  // Ends the die's waits for others. Safe from any thread.
  void Abort();

  // Drops the graphs and the link. Every die does so before any frees its memory.
  void Disconnect();

  // What the backend is told of a step with the rows that were staged last.
  Step MakeStep(int rows, bool single_rows = true) const;

  const Program& program() const { return program_; }
  Backend& backend() const { return backend_; }
  Recorder& recorder() { return recorder_; }
  const TimeLimits& limits() const { return limits_; }
  absl::Duration Patience() const { return limits_.Patience(rows_); }  // In its last step.
  int index() const { return index_; }
  uint64_t steps() const { return steps_; }  // Finished. All dies run the same ones.
  bool in_step() const { return in_step_; }

 private:
  // A stretch of a short step: a graph if it has one, else ops to queue one by one.
  struct Fragment : FragmentOps {
    explicit Fragment(const FragmentOps& cut) : FragmentOps(cut) {}
    bool opens = false;   // It begins with the copy of the input.
    bool closes = false;  // It ends with that of the marks.
    std::unique_ptr<Graph> graph;
  };
  using Fragments = std::vector<Fragment>;

  Fragments Cut(absl::Span<const Op> ops) const;
  absl::Status Capture(Fragments& fragments, const Step& step);
  absl::Status Stage(const StepPlan& step);
  absl::Status CopyInput(int rows);
  absl::Status Enqueue(absl::Span<const Op> ops, size_t first, Step step);
  absl::Status Enqueue(const Fragment& fragment, const Step& step);
  absl::Status ExchangeWithHost(const Op& op, int rows);
  absl::Status EnqueueOverlapped(const Op* product, const AllReduceOp& sum, const Step& step);
  absl::Status EnqueueDecode(int rows);
  absl::Status EnqueueLayers(const StepPlan& plan);
  absl::Status EnqueueHead(Outputs outputs);
  absl::Status FinishWithMtp(const StepPlan& step);
  absl::Status FollowWithMtp(const StepPlan& step);
  absl::Status EnqueueUnrecorded(absl::Span<const Op> ops, const Step& step);
  absl::Status EnqueueMtpStates(const float* residuals, int row, int rows);
  absl::Status EnqueueMtpInput(const StepPlan::Run& run, int row);
  absl::Status CopyRows(float* to, const float* from, size_t rows);
  float* LastResidual(int sequence) const;
  absl::Status CopyLogits(Outputs outputs);
  bool has_head() const { return program_.head.target_count > 0; }

  const ModelSpec& spec_;
  const RunConfig& config_;
  const Hooks& hooks_;
  const int index_;
  Backend& backend_;
  TimeLimits limits_;

  // In the order of their dependence, as they are destroyed in reverse.
  std::unique_ptr<HostExperts> host_experts_;  // If the die has any. It holds their region of memory.
  Regions<Memory> memory_;
  Program program_;
  std::vector<Op> one_row_;  // Program::decode, with its exchanges folded in if the transport can do that.
  Recorder recorder_;
  std::unique_ptr<Transport> transport_;
  std::vector<Fragments> decode_;  // [rows - 1].
  std::vector<Fragments> layers_;  // Likewise.

  std::atomic<uint64_t> steps_ = 0;
  std::atomic<bool> aborted_ = false;
  Signal changed_;

  const StepPlan* launched_ = nullptr;  // From Launch until Wait.
  bool in_step_ = false;
  bool rehearsed_ = false;  // Every kernel of a short step has run, with the other dies.
  int rows_ = 1;            // Of the last step.
  uint32_t next_tag_ = kFirstCount;
};

}  // namespace tandem
