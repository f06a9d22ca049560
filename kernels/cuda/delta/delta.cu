// Chooses the delta rule's kernels for a step.
#include <algorithm>

#include "kernels/cuda/delta/chunked.cuh"
#include "kernels/cuda/delta/recurrent.cuh"
#include "kernels/row_slice.h"

namespace tandem::cuda {
namespace delta {
namespace {

// Runs start at no more than the first `starts` rows.
void LaunchRuns(Queue& queue, const DeltaOp& op, const Step& step, int starts) {
  if (step.single_rows) {
    // Whole heads repeat the least work; parts of them occupy more of a large die.
    const int heads = op.value_heads * step.rows;
    const int shape = queue.tuning.shape > 0
                          ? queue.tuning.shape - 1
                          : (4 * heads <= queue.sms ? 2 : (heads <= queue.sms && step.rows > 1 ? 1 : 0));
    const int rows = std::min(op.head_dim, kMaxDim >> shape);
    Launch(queue, Decode, {dim3(op.head_dim / rows, op.value_heads, step.rows), kDecodeThreads}, op,
           step.row_info, rows, queue.tuning.shape > 0 ? queue.tuning.early : shape > 0,
           queue.dependent_launch, step.times);
    return;
  }
  Arena arena(step.scratch);
  const DeltaScratch scratch(arena, op, step.rows);
  const int channel_runs = op.key_heads + CeilDiv(op.value_heads * op.head_dim, kConvolveThreads);
  const bool chunked = TakesChunkedDelta(queue.arithmetic, step.rows);
  Launch(queue, chunked ? PrepareChunks : Convolve,
         {dim3(channel_runs, CeilDiv(step.rows, kChunk), starts), kConvolveThreads}, op, scratch,
         step.row_info);
  static_assert(kTileThreads == kRecurThreads);
  Launch(
      queue, chunked ? RecurInChunks : Recur,
      {dim3(CeilDiv(op.head_dim, chunked ? kTileRows : kRecurRows), op.value_heads, starts), kRecurThreads},
      op, scratch, step.row_info);
}

}  // namespace
}  // namespace delta

void LaunchDelta(Queue& queue, const DeltaOp& op, const Step& step) {
  if (step.is_short()) return delta::LaunchRuns(queue, op, step, step.rows);
  ForEachPart(op, step,
              [&](const DeltaOp& rows, const Step& part) { delta::LaunchRuns(queue, rows, part, 1); });
}

}  // namespace tandem::cuda
