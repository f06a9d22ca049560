// Causal attention over a paged KV cache: prepare, attend, and join.
//
// With few queries, their keys are split as finely as fills the die.
#include <algorithm>
#include <array>

#include "kernels/cuda/attention/attend_blocks.cuh"
#include "kernels/cuda/attention/attend_warps.cuh"
#include "kernels/cuda/attention/join.cuh"
#include "kernels/cuda/attention/prepare.cuh"
#include "kernels/row_slice.h"

namespace tandem::cuda::attention {
namespace {

// How many times to split the keys of each of `units` so that there are up to `wanted`.
int Splits(const Problem& problem, const Step& step, int units, int wanted) {
  const AttentionOp& op = problem.op;
  const int room = AttentionScratch::MostPartials(op.head_dim) / (step.rows * op.heads);
  // Only a long run's position is known here. Joining its queries costs as much as that many keys do.
  int keys = problem.run_rows > 1 ? step.host_row_info->position + step.rows : op.table_pitch * kPageTokens;
  if (op.window > 0) keys = std::min(keys, op.window + problem.run_rows + kKeyAlignment);
  const int least_keys = std::max({8, problem.key_step, problem.run_rows > 1 ? std::max(64, step.rows) : 0});
  return std::max(1, std::min({wanted / units, room, keys / least_keys}));
}

template <typename Cache, int kDim>
void LaunchAttend(Queue& queue, Problem problem, const Step& step) {
  using Shape = BlockShape<kDim>;
  // Turing has no room for the longest heads.
  if (problem.halves && Shape::kAllSharedBytes > static_cast<size_t>(queue.shared_bytes))
    problem.run_rows = 1;
  const AttentionOp& op = problem.op;
  const int rows = step.rows;
  const int runs = rows / problem.run_rows;
  const int queries = problem.run_rows * std::min(op.group_size, op.heads);
  const auto by_warps = [&](void (*kernel)(Problem), int key_step, int warps_per_sm) {
    const int groups = CeilDiv(queries, kQueries);
    problem.key_step = key_step;
    problem.splits =
        Splits(problem, step, groups * op.kv_heads * runs, queue.sms * warps_per_sm / WarpsOfHead(kDim));
    const int warps = kDim > kWarpDims ? 2 : kWarps;
    const int blocks = CeilDiv(groups * problem.splits * WarpsOfHead(kDim), warps);
    Launch(queue, kernel, {dim3(blocks, op.kv_heads, runs), warps * kWarp}, problem);
  };
  if (!problem.halves) {
    by_warps(AttendInFloats<Cache, kDim>, kFloatKeys, 8);
  } else if constexpr (Cache::kGivesHalves) {
    if (problem.run_rows == 1) {
      by_warps(AttendInHalves<Cache, kDim>, kHalfKeys, kDim <= 128 ? 12 : 8);
    } else {
      const int groups = CeilDiv(queries, Shape::kQueries);
      problem.key_step = Shape::kKeys;
      problem.splits = Splits(problem, step, groups * op.kv_heads, queue.sms);
      Launch(queue, AttendInBlocks<Cache, kDim>,
             {dim3(op.kv_heads * problem.splits, groups), Shape::kWarps * kWarp, Shape::kSharedBytes},
             problem);
    }
  }
  if (problem.splits == 1) return;
  if (problem.splits <= kAtOnce)
    return Launch(queue, JoinFew, {rows * op.heads, RoundUp(op.head_dim, kWarp)}, problem);
  const int join_warps = std::min(kJoinWarps, CeilDiv(problem.splits, 2 * kAtOnce));
  Launch(queue, Join, {dim3(rows * op.heads, CeilDiv(op.head_dim, kWarp)), join_warps * kWarp}, problem);
}

template <typename Cache>
void LaunchFor(Queue& queue, const AttentionOp& op, const Step& step, int run_rows) {
  Arena arena(step.scratch);
  const bool halves = Cache::kGivesHalves && queue.arithmetic.tensor_cores;
  const Problem problem = {op,
                           AttentionScratch(arena, op, step.rows),
                           step.row_info,
                           run_rows,
                           1,
                           1,
                           halves,
                           queue.dependent_launch,
                           step.times};
  const int size = op.head_dim <= 64 ? 0 : (op.head_dim <= 128 ? 1 : WarpsOfHead(op.head_dim) + 1);
  const std::array prepare = {Prepare<Cache, 128>, Prepare<Cache, 128>, Prepare<Cache, 256>,
                              Prepare<Cache, 512>};
  Launch(queue, prepare[size],
         {dim3(step.rows, CeilDiv(op.heads + op.kv_heads, kPrepareWarps)), kPrepareWarps * kWarp}, problem);
  if (op.heads == 0) return;
  const auto attend = std::array{LaunchAttend<Cache, 64>, LaunchAttend<Cache, 128>, LaunchAttend<Cache, 256>,
                                 LaunchAttend<Cache, 512>}[size];
  if (!queue.arithmetic.exact || run_rows > 1 || step.rows > kMaxMatVecRows)
    return attend(queue, problem, step);
  // How keys are split depends on the room that other rows leave, so under exact math each row goes alone.
  for (int row = 0; row < step.rows; ++row) {
    Problem alone = problem;
    alone.op = FromRow(op, row);
    alone.row_info += row;
    SkipRows(alone.scratch.queries, static_cast<size_t>(row) * op.heads, op.head_dim);
    attend(queue, alone, Step());
  }
}

}  // namespace
}  // namespace tandem::cuda::attention

namespace tandem::cuda {

// In a short step, each row attends as if it were a run of its own, so the launches suit any runs. So
// does a short run in a long step, which then has the same bits.
void LaunchAttention(Queue& queue, const AttentionOp& op, const Step& step) {
  using attention::LaunchFor;
  const auto launch = op.cache_type == DType::kQ8_0  ? LaunchFor<ByteCache>
                      : op.cache_type == DType::kF16 ? LaunchFor<FloatCache<__half>>
                                                     : LaunchFor<FloatCache<float>>;
  if (step.is_short()) return launch(queue, op, step, 1);
  ForEachPart(op, step, [&](const AttentionOp& rows, const Step& part) {
    launch(queue, rows, part, part.single_rows || part.is_short() ? 1 : part.rows);
  });
}

}  // namespace tandem::cuda
