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

// The block's rows from `row` on follow the model's `residuals`.
absl::Status Executor::EnqueueMtpStates(const float* residuals, int row, int rows) {
  if (rows == 0) return absl::OkStatus();
  NormOp norm = program_.mtp->after_model;
  norm.x = residuals;
  norm.out += static_cast<size_t>(row) * spec_.width;
  return residuals != nullptr ? backend_.Run(norm, MakeStep(rows))
                              : backend_.Run(ClearOp{norm.out, spec_.width}, MakeStep(rows));
}

// For the first token of a run, which is at `row`. Zeros come before a sequence.
absl::Status Executor::EnqueueMtpInput(const StepPlan::Run& run, int row) {
  return EnqueueMtpStates(run.position > 0 ? LastResidual(run.sequence) : nullptr, row, 1);
}

// A short step's results do not wait for the block, which works while the host prepares the next step.
absl::Status Executor::FinishWithMtp(const StepPlan& step) {
  RETURN_IF_ERROR(CopyRows(program_.mtp->embeddings, program_.host_input.residual, step.rows));
  if (step.is_short()) return Finish(step.rows, [&] { return FollowWithMtp(step); });
  RETURN_IF_ERROR(FollowWithMtp(step));
  return Finish(step.rows);
}

// Gives the block its keys and values for a step, from the model's true states. It is queued while the step
// runs. The copies come after all kernels, which then overlap.
absl::Status Executor::FollowWithMtp(const StepPlan& step) {
  const MtpProgram& mtp = *program_.mtp;
  const auto residual = [&](size_t row) { return program_.input.residual + row * spec_.width; };
  int row = 0;
  for (const StepPlan::Run& run : step.runs) {
    const int count = static_cast<int>(run.tokens.size());
    RETURN_IF_ERROR(EnqueueMtpInput(run, row));
    RETURN_IF_ERROR(EnqueueMtpStates(residual(row), row + 1, count - 1));
    row += count;
  }
  RETURN_IF_ERROR(EnqueueUnrecorded(mtp.follow, MakeStep(step.rows, step.is_decode())));
  size_t end = 0;
  for (const StepPlan::Run& run : step.runs) {
    end += run.tokens.size();
    RETURN_IF_ERROR(CopyRows(LastResidual(run.sequence), residual(end - 1), 1));
  }
  return absl::OkStatus();
}

absl::Status Executor::RunMtp(const StepPlan& step, bool follows_draft) {
  if (!program_.mtp) return absl::OkStatus();
  const MtpProgram& mtp = *program_.mtp;
  limits_.BeginStep(1);
  const absl::Cleanup unguard = [this] { limits_.EndStep(); };
  RETURN_IF_ERROR(Stage(step));
  RETURN_IF_ERROR(CopyInput(/*rows=*/0));
  RETURN_IF_ERROR(CopyRows(mtp.embeddings, program_.host_input.residual, 1));
  RETURN_IF_ERROR(follows_draft ? backend_.Run(mtp.after_draft, MakeStep(1))
                                : EnqueueMtpInput(step.runs[0], 0));
  RETURN_IF_ERROR(EnqueueUnrecorded(mtp.draft, MakeStep(1)));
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
