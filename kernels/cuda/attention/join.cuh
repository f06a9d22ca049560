// After attention whose keys were split: joins each query's partial results.
#pragma once

#include "kernels/cuda/attention/problem.cuh"

namespace tandem::cuda::attention {

struct Partial {
  float top = kNoScore;
  float total = 0;
  float sum = 0;
};

template <int kCount>
TANDEM_DEVICE Partial Joined(const Partial (&parts)[kCount]) {
  Partial joined;
#pragma unroll
  for (const Partial& part : parts) joined.top = fmaxf(joined.top, part.top);
#pragma unroll
  for (const Partial& part : parts) {
    const float share = Exp2(part.top - joined.top);
    joined.total = fmaf(part.total, share, joined.total);
    joined.sum = fmaf(part.sum, share, joined.sum);
  }
  return joined;
}

// x: the query; y: a run of 32 dimensions. The warps share the splits.
constexpr int kJoinWarps = 16;  // At most.
constexpr int kAtOnce = 8;      // Splits whose loads are under way together.
__global__ void __launch_bounds__(kJoinWarps* kWarp) Join(Problem problem) {
  __shared__ float partials[kJoinWarps][3][kWarp];
  LetNextStart();
  const AttentionOp& op = problem.op;
  const size_t query = blockIdx.x;
  const int dim = min(static_cast<int>(blockIdx.y) * kWarp + LaneId(), op.head_dim - 1);
  const int splits = problem.Keys(static_cast<int>(blockIdx.x) / op.heads / problem.run_rows).Splits();
  AwaitPrevious();
  const float gate_logit = problem.GateLogit(query, dim);  // Its sigmoid would hold up the other loads.
  Partial joined;
#pragma unroll 1
  for (int first = WarpId(); first < splits; first += WarpCount() * kAtOnce) {
    Partial parts[kAtOnce + 1];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int split = first + i * WarpCount();
      if (split >= splits) continue;
      const size_t at = query * problem.splits + split;
      const float2 stats = reinterpret_cast<const float2*>(problem.scratch.stats)[at];
      parts[i] = {stats.x, stats.y, problem.scratch.sums[at * op.head_dim + dim]};
    }
    parts[kAtOnce] = joined;
    joined = Joined(parts);
  }
  partials[WarpId()][0][LaneId()] = joined.top;
  partials[WarpId()][1][LaneId()] = joined.total;
  partials[WarpId()][2][LaneId()] = joined.sum;
  __syncthreads();
  if (WarpId() != 0) return;
  Partial parts[kJoinWarps];
#pragma unroll
  for (int warp = 0; warp < kJoinWarps; ++warp) {
    if (warp < WarpCount())
      parts[warp] = {partials[warp][0][LaneId()], partials[warp][1][LaneId()], partials[warp][2][LaneId()]};
  }
  joined = Joined(parts);
  op.out[query * op.head_dim + dim] = joined.sum * problem.Normalizer(static_cast<int>(query), {joined.top, joined.total}) * problem.Gate(gate_logit);
  NoteEnd(problem.times);
}

}  // namespace tandem::cuda::attention
