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

constexpr int kAtOnce = 8;  // Splits whose loads are under way together.

// An element of the result, of the query that is the block's x.
struct Element {
  const Problem& problem;
  int dim;
  int splits;
  float gate_logit = 0;  // Its sigmoid would hold up the other loads.

  // Waits for the previous kernel.
  TANDEM_DEVICE Element(const Problem& problem, int own_dim)
      : problem(problem),
        dim(min(own_dim, problem.op.head_dim - 1)),
        splits(problem.Keys(static_cast<int>(blockIdx.x) / problem.op.heads / problem.run_rows).Splits()) {
    AwaitPrevious();
    gate_logit = problem.GateLogit(blockIdx.x, dim);
  }

  // With up to kAtOnce more splits, `stride` apart.
  TANDEM_DEVICE Partial Add(Partial earlier, int first, int stride) const {
    Partial parts[kAtOnce + 1];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int split = first + i * stride;
      if (split >= splits) continue;
      const size_t at = static_cast<size_t>(blockIdx.x) * problem.splits + split;
      const float2 stats = reinterpret_cast<const float2*>(problem.scratch.stats)[at];
      parts[i] = {stats.x, stats.y, problem.scratch.sums[at * problem.op.head_dim + dim]};
    }
    parts[kAtOnce] = earlier;
    return Joined(parts);
  }

  TANDEM_DEVICE void Store(Partial all) const {
    const float factor = problem.Normalizer(static_cast<int>(blockIdx.x), {all.top, all.total});
    problem.op.out[static_cast<size_t>(blockIdx.x) * problem.op.head_dim + dim] =
        all.sum * factor * problem.Gate(gate_logit);
    NoteEnd(problem.times);
  }
};

// For up to kAtOnce splits: a thread for each dimension.
__global__ void JoinFew(const Problem problem) {
  LetNextStart();
  const Element element(problem, static_cast<int>(threadIdx.x));
  element.Store(element.Add({}, 0, 1));
}

// For more: y is a run of 32 dimensions, and the warps share the splits.
constexpr int kJoinWarps = 16;  // At most.
__global__ void __launch_bounds__(kJoinWarps* kWarp) Join(const Problem problem) {
  __shared__ float partials[kJoinWarps][3][kWarp];
  LetNextStart();
  const Element element(problem, static_cast<int>(blockIdx.y) * kWarp + LaneId());
  Partial joined;
#pragma unroll 1
  for (int first = WarpId(); first < element.splits; first += WarpCount() * kAtOnce)
    joined = element.Add(joined, first, WarpCount());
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
  element.Store(Joined(parts));
}

}  // namespace tandem::cuda::attention
