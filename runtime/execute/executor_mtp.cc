// The executor's part in drafting with the MTP block. Its ops are queued one by one, and only when no die
// needs any more of this thread to end a wait, so they need neither graphs nor a rehearsal.
#include "absl/cleanup/cleanup.h"
#include "kernels/base/status.h"
#include "runtime/execute/executor.h"

namespace tandem {

absl::Status Executor::CopyRows(float* to, const float* from, size_t rows) {
  return rows == 0 ? absl::OkStatus() : backend_.Copy(to, from, sizeof(float) * rows * spec_.width);
}

float* Executor::LastResidual(int sequence) const {
  return program_.mtp->last + sequence * (program_.state_bytes / sizeof(float));
}

float* Executor::VerifiedResiduals(int sequence) const {
  return program_.mtp->verified + static_cast<size_t>(sequence) * kMaxBatchRows * spec_.width;
}

absl::Status Executor::EnqueueMtp(absl::Span<const Op> ops, const Step& step) {
  for (const Op& op : ops) {
    limits_.BeginOp(kNoLayer);
    RETURN_IF_ERROR(backend_.Run(op, step));
  }
  return absl::OkStatus();
}

// For the first token of a run, which is at `row`.
absl::Status Executor::EnqueueMtpInput(const StepPlan::Run& run, int row, int after) {
  const size_t width = spec_.width;
  float* earlier = program_.mtp->earlier + row * width;
  if (run.position == 0) return backend_.Run(ClearOp{earlier, spec_.width}, MakeStep(1));
  return CopyRows(earlier,
                  after == kAfterHeldTokens ? LastResidual(run.sequence)
                                            : VerifiedResiduals(run.sequence) + after * width,
                  1);
}

// Gives the block its keys and values for a step, from the model's true states. It is queued while the step
// runs.
absl::Status Executor::FollowWithMtp(const StepPlan& step) {
  const MtpProgram& mtp = *program_.mtp;
  const size_t width = spec_.width;
  RETURN_IF_ERROR(CopyRows(mtp.embeddings, program_.host_input.residual, step.rows));
  int row = 0;
  for (const StepPlan::Run& run : step.runs) {
    const size_t count = run.tokens.size();
    const float* residuals = program_.input.residual + row * width;
    RETURN_IF_ERROR(EnqueueMtpInput(run, row, kAfterHeldTokens));
    RETURN_IF_ERROR(CopyRows(mtp.earlier + (row + 1) * width, residuals, count - 1));
    RETURN_IF_ERROR(CopyRows(LastResidual(run.sequence), residuals + (count - 1) * width, 1));
    if (run.has_drafts) RETURN_IF_ERROR(CopyRows(VerifiedResiduals(run.sequence), residuals, count));
    row += static_cast<int>(count);
  }
  return EnqueueMtp(mtp.follow, MakeStep(step.rows, step.is_decode()));
}

absl::Status Executor::RunMtp(const StepPlan& step, int after) {
  if (!program_.mtp) return absl::OkStatus();
  const MtpProgram& mtp = *program_.mtp;
  limits_.BeginStep(1);
  const absl::Cleanup unguard = [this] { limits_.EndStep(); };
  RETURN_IF_ERROR(Stage(step));
  RETURN_IF_ERROR(CopyInput(/*rows=*/0));
  RETURN_IF_ERROR(CopyRows(mtp.embeddings, program_.host_input.residual, 1));
  if (after != kAfterLastDraft) RETURN_IF_ERROR(EnqueueMtpInput(step.runs[0], 0, after));
  RETURN_IF_ERROR(EnqueueMtp({after == kAfterLastDraft ? Op(mtp.chain) : mtp.draft[0]}, MakeStep(1)));
  RETURN_IF_ERROR(EnqueueMtp(absl::MakeSpan(mtp.draft).subspan(1), MakeStep(1)));
  RETURN_IF_ERROR(CopyLogits(step.outputs));
  return Finish();
}

}  // namespace tandem
