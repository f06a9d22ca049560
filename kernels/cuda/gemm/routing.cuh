// Chooses the rows' experts, and sorts the pairs into batches by expert.
#pragma once

#include "kernels/cuda/matvec/choose.cuh"

namespace tandem::cuda {

constexpr int kRoutingThreads = 512;

// A whole warp calls this.
TANDEM_DEVICE void ChooseForRow(const Routing& routing, int row, bool quickly) {
  const ExpertChoice choice =
      ChooseExperts(routing.logits + row * routing.experts, routing.experts, routing.used, quickly)
          .Weighted(routing.used, routing.expert_scales);
  if (LaneId() < routing.used) routing.made[row * routing.used + LaneId()] = choice;
}

// The sum over the block's earlier threads.
TANDEM_DEVICE int2 SumBefore(int2 own, int2& total) {
  __shared__ int2 warps[kRoutingThreads / kWarp];
  int2 sum = own;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int2 other = {__shfl_up_sync(kAllLanes, sum.x, distance),
                        __shfl_up_sync(kAllLanes, sum.y, distance)};
    if (LaneId() >= distance) sum = {sum.x + other.x, sum.y + other.y};
  }
  if (LaneId() == kWarp - 1) warps[WarpId()] = sum;
  __syncthreads();
  total = {};
#pragma unroll
  for (int warp = 0; warp < kRoutingThreads / kWarp; ++warp) {
    if (warp == WarpId()) sum = {sum.x + total.x, sum.y + total.y};
    total = {total.x + warps[warp].x, total.y + warps[warp].y};
  }
  return {sum.x - own.x, sum.y - own.y};
}

// A whole block calls this. The order within an expert varies from run to run; no result does.
TANDEM_DEVICE void SortPairs(const Routing& routing) {
  __shared__ int counts[kMaxExperts];
  const int thread = static_cast<int>(threadIdx.x);
  const int pairs = routing.rows * routing.used;
  const auto for_each_pair = [&](auto visit) {
    constexpr int kAtOnce = 8;
#pragma unroll 1
    for (int first = thread; first < pairs; first += kAtOnce * kRoutingThreads) {
      uint32_t experts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int pair = first + i * kRoutingThreads;
        experts[i] = pair < pairs ? __ldcg(&routing.choices[pair].expert) : 0;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        // A failed exchange leaves anything.
        const int pair = first + i * kRoutingThreads;
        if (pair < pairs) visit(pair, atomicAdd(&counts[min(experts[i], routing.experts - 1U)], 1));
      }
    }
  };
  for (int expert = thread; expert < routing.experts; expert += kRoutingThreads) counts[expert] = 0;
  __syncthreads();
  for_each_pair([](int /*pair*/, int /*earlier*/) {});
  __syncthreads();

  const int each = CeilDiv(routing.experts, kRoutingThreads);
  const int end = min(routing.experts, (thread + 1) * each);
  const auto batch_size = [&](int count) {
    return count <= routing.batch_tokens ? routing.batch_tokens : EvenBatch(count, routing.batch_tokens);
  };
  int2 own = {};  // Pairs and batches.
#pragma unroll 1
  for (int expert = thread * each; expert < end; ++expert)
    own = {own.x + counts[expert], own.y + CeilDiv(counts[expert], batch_size(counts[expert]))};
  int2 total;
  int2 next = SumBefore(own, total);
#pragma unroll 1
  for (int expert = thread * each; expert < end; ++expert) {
    const int count = counts[expert];
    const int size = batch_size(count);
    counts[expert] = next.x;
#pragma unroll 1
    for (int done = 0; done < count; done += size)
      routing.order.batches[next.y++] = {expert, next.x + done, min(count - done, size)};
    next.x += count;
  }
  const int batches = ExpertOrder::MostBatches(routing.experts, pairs, routing.batch_tokens);
#pragma unroll 1
  for (int batch = total.y + thread; batch < batches; batch += kRoutingThreads)
    routing.order.batches[batch] = {};
  __syncthreads();
  for_each_pair([&](int pair, int place) { routing.order.pairs[place] = pair; });
}

}  // namespace tandem::cuda
