// The executor's part in drafts: the MTP block, and the rollback of a recurrent state. Their ops are queued
// one by one, and only when no die needs any more of this thread to end a wait, so they need neither graphs
// nor a rehearsal.
#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "kernels/base/status.h"
#include "kernels/row_slice.h"
#include "runtime/execute/executor.h"

namespace tandem {

absl::Status Executor::CopyRows(float* to, const float* from, size_t rows) {
  return rows == 0 ? absl::OkStatus() : backend_.Copy(to, from, sizeof(float) * rows * spec_.width);
}

float* Executor::LastResidual(int sequence) const {
  return program_.mtp->last + sequence * (program_.state_bytes / sizeof(float));
}

absl::Status Executor::EnqueueUnrecorded(absl::Span<const Op> ops, const Step& step) {
  for (const Op& op : ops) {
    limits_.BeginOp(kNoLayer);
    RETURN_IF_ERROR(backend_.Run(op, step));
  }
  return absl::OkStatus();
}

// For the first token of a run, which is at `row`.
absl::Status Executor::EnqueueMtpInput(const StepPlan::Run& run, int row) {
  const size_t width = spec_.width;
  float* earlier = program_.mtp->earlier + row * width;
  if (run.position == 0) return backend_.Run(ClearOp{earlier, spec_.width}, MakeStep(1));
  return CopyRows(earlier, LastResidual(run.sequence), 1);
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
    RETURN_IF_ERROR(EnqueueMtpInput(run, row));
    RETURN_IF_ERROR(CopyRows(mtp.earlier + (row + 1) * width, residuals, count - 1));
    RETURN_IF_ERROR(CopyRows(LastResidual(run.sequence), residuals + (count - 1) * width, 1));
    row += static_cast<int>(count);
  }
  return EnqueueUnrecorded(mtp.follow, MakeStep(step.rows, step.is_decode()));
}

absl::Status Executor::RunMtp(const StepPlan& step, bool follows_draft) {
  if (!program_.mtp) return absl::OkStatus();
  const MtpProgram& mtp = *program_.mtp;
  limits_.BeginStep(1);
  const absl::Cleanup unguard = [this] { limits_.EndStep(); };
  RETURN_IF_ERROR(Stage(step));
  RETURN_IF_ERROR(CopyInput(/*rows=*/0));
  RETURN_IF_ERROR(CopyRows(mtp.embeddings, program_.host_input.residual, 1));
  if (!follows_draft) RETURN_IF_ERROR(EnqueueMtpInput(step.runs[0], 0));
  RETURN_IF_ERROR(EnqueueUnrecorded({follows_draft ? Op(mtp.chain) : mtp.draft[0]}, MakeStep(1)));
  RETURN_IF_ERROR(EnqueueUnrecorded(absl::MakeSpan(mtp.draft).subspan(1), MakeStep(1)));
  RETURN_IF_ERROR(CopyLogits(step.outputs));
  return Finish();
}

// The header and the residual are still those of the step with the drafts. Each run has its own rows of those
// and of the kept inputs, so one sequence's rollback leaves what another's needs.
absl::Status Executor::RollBack(int sequence, int spare_state, int rows) {
  const size_t bytes = program_.state_bytes;
  if (bytes == 0) return absl::OkStatus();
  limits_.BeginStep(rows);
  const absl::Cleanup unguard = [this] { limits_.EndStep(); };
  RowInfo* staged = program_.host_input.header->rows;
  const size_t first =
      std::find_if(staged, staged + rows_, [&](RowInfo row) { return row.sequence == sequence; }) - staged;
  staged[first].run_rows = rows;

  std::byte* states = memory_.states.get();
  RETURN_IF_ERROR(backend_.Copy(states + sequence * bytes, states + spare_state * bytes, bytes));
  if (program_.mtp) {
    RETURN_IF_ERROR(
        CopyRows(LastResidual(sequence), program_.input.residual + (first + rows - 1) * spec_.width, 1));
  }
  RETURN_IF_ERROR(CopyInput(/*rows=*/0));
  Step step = MakeStep(rows, /*single_rows=*/false);
  step.row_info += first;
  for (const Op& op : program_.rollback)
    RETURN_IF_ERROR(EnqueueUnrecorded({FromRow(std::get<DeltaOp>(op), first)}, step));
  return Finish(rows);
}

}  // namespace tandem
