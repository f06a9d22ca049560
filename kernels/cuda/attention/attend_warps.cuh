// Attention in which a warp takes eight queries that share a KV head, and one split of their keys, straight
// from the cache. In float32 for any rows, or on tensor cores for runs of one row.
//
// The grid's x is the eight queries and the split; y the KV head; z the run. Two warps that share a head are
// a block.
#pragma once

#include "kernels/cuda/attention/problem.cuh"

namespace tandem::cuda::attention {

constexpr int kWarps = 4;
constexpr int kQueries = AttentionScratch::kQueriesPerWarp;

// A warp's share.
struct WarpTask {
  QueryGroup group;
  int kv_head;
  int split;
  int first;  // Of its queries, within the group. Negative if it has nothing to do.
  int sequence;
  int begin, end;  // Keys.
  int first_dim;

  TANDEM_DEVICE WarpTask(const Problem& problem, bool shares_head)
      : group(problem, static_cast<int>(blockIdx.z), static_cast<int>(blockIdx.y)),
        kv_head(static_cast<int>(blockIdx.y)) {
    const int warp = __shfl_sync(kAllLanes, WarpId(), 0);
    const int item =
        shares_head ? static_cast<int>(blockIdx.x) : static_cast<int>(blockIdx.x) * kWarps + warp;
    first_dim = shares_head ? warp * kWarpDims : 0;
    split = item % problem.splits;
    // The last queries have the most keys, so they start first.
    first = (CeilDiv(group.count, kQueries) - 1 - item / problem.splits) * kQueries;
    const RowInfo info = problem.row_info[group.Row(max(first, 0))];
    const KeySpan keys = problem.Keys(static_cast<int>(blockIdx.z));
    if (keys.Begin(split) >= keys.end) first = -1;
    sequence = info.sequence;
    begin = max(keys.Begin(split), problem.FirstRead(info.position));
    end = min(keys.Begin(split + 1), problem.row_info[group.Row(max(first, 0) + kQueries - 1)].position + 1);
  }
};

// `count` positions from `first` on, which lie in one page.
template <typename Cache>
TANDEM_DEVICE void PrefetchKeys(const Cache& rows, int first, int count) {
  const auto bytes =
      static_cast<const char*>(rows.Address(1, 0)) - static_cast<const char*>(rows.Address(0, 0));
  PrefetchToL2(rows.Address(first, 0), static_cast<int>(bytes) * count);
}

// A lane has kDims dimensions of every query, and four lanes keep each query's softmax.
constexpr int kFloatKeys = kWarp / kQueries;  // Per iteration, which gives each lane one score.
template <typename Cache, int kHeadDim>
__global__ void __launch_bounds__(kWarps* kWarp, 2) AttendInFloats(Problem problem) {
  constexpr int kDims = kHeadDim / WarpsOfHead(kHeadDim) / kWarp;
  using CacheSlice = typename Cache::template Loaded<kDims>;
  constexpr int kKeys = kFloatKeys;
  __shared__ float4 shared_weights[kWarps][kQueries];
  LetNextStart();
  const AttentionOp& op = problem.op;
  const int lane = LaneId();
  const WarpTask task(problem, kHeadDim > kWarpDims);
  if (task.first < 0) return;
  const int begin = task.begin;
  const int end = task.end;
  const int my_query = task.group.Query(problem, task.first + lane / kKeys);
  const int position = problem.row_info[task.group.Row(task.first + lane / kKeys)].position;
  const int my_begin = problem.FirstKey(position);
  const int my_end = min(end, position + 1);

  const bool has_dims = task.first_dim + lane * kDims < op.head_dim;
  const int first_dim = has_dims ? task.first_dim + lane * kDims : 0;
  const auto rows_of = [&](std::byte* cache, size_t page) { return Cache(op, cache + page, task.kv_head); };
  size_t page = PageOffset(op, task.sequence, begin);
  if (problem.prefetches && lane < 2)
    PrefetchKeys(rows_of(lane == 0 ? op.k_cache : op.v_cache, page), begin,
                 min(2 * kKeys, kPageTokens - begin % kPageTokens));
  const float* sources[kQueries];
#pragma unroll
  for (int q = 0; q < kQueries; ++q) {
    const size_t query = __shfl_sync(kAllLanes, my_query, q * kKeys);
    sources[q] = problem.scratch.queries + query * op.head_dim + first_dim;
  }
  AwaitPrevious();  // Every query's first split gets here, so the kernel cannot end before the previous one.

  float queries[kQueries][kDims];
#pragma unroll
  for (int q = 0; q < kQueries; ++q) {
    const auto slice = *reinterpret_cast<const Slice<float, kDims>*>(sources[q]);
#pragma unroll
    for (int d = 0; d < kDims; ++d) queries[q][d] = has_dims ? slice[d] : 0;
  }
  const auto load = [&](std::byte* cache, int first, CacheSlice(&slices)[kKeys]) {
    const Cache rows = rows_of(cache, page);
#pragma unroll
    for (int k = 0; k < kKeys; ++k) slices[k] = rows.template Load<kDims>(min(first + k, end - 1), first_dim);
  };

  const bool prefetching_lane = problem.prefetches && problem.run_rows == 1 && lane < 2;
  float sums[kQueries][kDims] = {};
  Softmax softmax;
  CacheSlice keys[kKeys];
  CacheSlice values[kKeys];
  load(op.k_cache, begin, keys);
  for (int first = begin; first < end; first += kKeys) {
    load(op.v_cache, first, values);
    if (const int next = first + kKeys; next % kPageTokens == 0 && next < end)
      page = PageOffset(op, task.sequence, next);
    if (const int ahead = first + 2 * kKeys; prefetching_lane && ahead + kKeys <= end) {
      const size_t its_page = ahead % kPageTokens == 0 ? PageOffset(op, task.sequence, ahead) : page;
      PrefetchKeys(rows_of(lane == 0 ? op.k_cache : op.v_cache, its_page), ahead, kKeys);
    }
    float dots[kQueries * kKeys] = {};
#pragma unroll
    for (int i = 0; i < kKeys * kDims; ++i) {
      const float element = keys[i / kDims][i % kDims];
#pragma unroll
      for (int q = 0; q < kQueries; ++q)
        dots[q * kKeys + i / kDims] = fmaf(queries[q][i % kDims], element, dots[q * kKeys + i / kDims]);
    }
    load(op.k_cache, first + kKeys, keys);

    const int key = first + lane % kKeys;
    const bool visible = key >= my_begin && key < my_end;
    float score = SumEach<kWarp>(dots);
    if constexpr (kHeadDim > kWarpDims) AddOtherWarp<2, 1>(&score);
    float new_top = visible ? fmaxf(softmax.top, score) : softmax.top;
    new_top = fmaxf(new_top, __shfl_xor_sync(kAllLanes, new_top, 1));
    new_top = fmaxf(new_top, __shfl_xor_sync(kAllLanes, new_top, 2));
    const float weight = visible ? exp2f(score - new_top) : 0;
    if (__any_sync(kAllLanes, new_top != softmax.top)) {
      const float shrink = exp2f(softmax.top - new_top);
      softmax = {new_top, softmax.total * shrink};
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
        const float factor = __shfl_sync(kAllLanes, shrink, q * kKeys);
#pragma unroll
        for (float& sum : sums[q]) sum *= factor;
      }
    }
    softmax.total += weight;
    __syncwarp();
    reinterpret_cast<float*>(shared_weights[WarpId()])[lane] = weight;
    __syncwarp();
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      const float4 weights = shared_weights[WarpId()][q];
#pragma unroll
      for (int d = 0; d < kDims; ++d)
        sums[q][d] = Dot(weights, {values[0][d], values[1][d], values[2][d], values[3][d]}, sums[q][d]);
    }
  }

  softmax.total = WarpSum(softmax.total, kKeys);
  const float my_factor = problem.Finish(my_query, task.split, softmax);
#pragma unroll
  for (int q = 0; q < kQueries; ++q) {
    const size_t query = __shfl_sync(kAllLanes, my_query, q * kKeys);
    const float factor = __shfl_sync(kAllLanes, my_factor, q * kKeys);
    Slice<float, kDims> slice;
#pragma unroll
    for (int d = 0; d < kDims; ++d) slice.elements[d] = sums[q][d];
    if (task.first + q < task.group.count && has_dims)
      problem.Store(query, task.split, first_dim, slice, factor, problem.GateLogits<kDims>(query, first_dim));
  }
  if (problem.splits == 1) NoteEnd(problem.times);
}

// Keys and dimensions are the rows of the products, and the queries their columns. Lane 4g + t keeps the
// softmaxes of queries 2t and 2t + 1. It loads 16 bytes at a time, since the order of dimensions is free.
constexpr int kHalfKeys = 16;
template <typename Cache, int kHeadDim>
TANDEM_DEVICE void AttendOneRow(const Problem& problem) {
  constexpr int kDim = kHeadDim / WarpsOfHead(kHeadDim);
  using Eight = typename Cache::template Loaded<8>;
  LetNextStart();
  const AttentionOp& op = problem.op;
  const WarpTask task(problem, kHeadDim > kWarpDims);
  if (task.first < 0) return;
  const int g = LaneId() / 4;
  const int t = LaneId() % 4;
  const int first_key = problem.FirstKey(problem.row_info[task.group.first_row].position);
  const auto rows_of = [&](std::byte* cache, size_t page) { return Cache(op, cache + page, task.kv_head); };
  size_t page = PageOffset(op, task.sequence, task.begin);
  if (problem.prefetches && LaneId() < 2)
    PrefetchKeys(rows_of(LaneId() == 0 ? op.k_cache : op.v_cache, page), task.begin, kHalfKeys);
  const int own[2] = {task.group.Query(problem, task.first + 2 * t),
                      task.group.Query(problem, task.first + 2 * t + 1)};
  const auto* source = reinterpret_cast<const uint4*>(problem.scratch.queries) +
                       task.group.Query(problem, task.first + g) * (op.head_dim / 8) + task.first_dim / 8;
  const int dims = op.head_dim - task.first_dim;
  AwaitPrevious();

  uint4 queries[kDim / 32];
#pragma unroll
  for (int i = 0; i < kDim / 32; ++i)
    queries[i] = 32 * i + 8 * t < dims ? __ldcg(source + 4 * i + t) : uint4{};
  const float divisors[2] = {__ldcg(problem.scratch.divisors + own[0]),
                             __ldcg(problem.scratch.divisors + own[1])};
  // Past the last key or dimension it reads another, whose weight is 0.
  const auto load = [&](const Cache& rows, int key, int dim) {
    return rows.LoadOnce(min(key, task.end - 1), dim < dims ? task.first_dim + dim : 0);
  };
  Eight keys[2][kDim / 32];
  const auto load_keys = [&](int first) {
    const Cache rows = rows_of(op.k_cache, page);
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i)
      keys[i % 2][i / 2] = load(rows, first + i % 2 * 8 + g, i / 2 * 32 + 8 * t);
  };
  float sums[kDim / 16][4] = {};
  Softmax softmaxes[2];
  load_keys(task.begin);
#pragma unroll 1
  for (int first = task.begin; first < task.end; first += kHalfKeys) {
    Eight values[kDim / 64][4];
    const Cache rows = rows_of(op.v_cache, page);
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i)
      values[i / 4][i % 4] = load(rows, first + 2 * t + i % 2 + i % 4 / 2 * 8, i / 4 * 64 + 8 * g);
    const int next = first + kHalfKeys;
    if (next % kPageTokens == 0 && next < task.end) page = PageOffset(op, task.sequence, next);

    float parts[2][4] = {};
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i) {
      const uint4 upper = keys[0][i].Halves();
      const uint4 lower = keys[1][i].Halves();
      MultiplyHalves(parts[0], {upper.x, lower.x, upper.y, lower.y}, {queries[i].x, queries[i].y});
      MultiplyHalves(parts[1], {upper.z, lower.z, upper.w, lower.w}, {queries[i].z, queries[i].w});
    }
    if (next < task.end) load_keys(next);
#pragma unroll
    for (int i = 0; i < 4; ++i) parts[0][i] += parts[1][i];
    if constexpr (kHeadDim > kWarpDims) AddOtherWarp<2, 4>(parts[0]);

    float weights[4];
    float shrinks[2];
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      bool visible[2];
      float scores[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        visible[i] = first + 8 * i + g >= first_key && first + 8 * i + g < task.end;
        scores[i] = visible[i] ? parts[0][2 * i + q] * divisors[q] : kNoScore;
      }
      float top = fmaxf(softmaxes[q].top, fmaxf(scores[0], scores[1]));
#pragma unroll
      for (int distance = 4; distance < kWarp; distance *= 2)
        top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, distance));
#pragma unroll
      for (int i = 0; i < 2; ++i) weights[2 * i + q] = visible[i] ? Exp2(scores[i] - top) : 0;
      shrinks[q] = Exp2(softmaxes[q].top - top);
      softmaxes[q] = {top, fmaf(softmaxes[q].total, shrinks[q], weights[q] + weights[2 + q])};
    }
    const uint2 by_query = {Transposed(PackHalves(weights[0], weights[1])),
                            Transposed(PackHalves(weights[2], weights[3]))};
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      uint32_t pairs[4];  // Dimensions 2 * (i % 4) and the next of the lane's eight, for each of its keys.
#pragma unroll
      for (int key = 0; key < 4; ++key) {
        const uint4 eight = values[i / 4][key].Halves();
        const uint32_t words[4] = {eight.x, eight.y, eight.z, eight.w};
        pairs[key] = words[i % 4];
        sums[i][key] *= shrinks[key % 2];
      }
      MultiplyHalves(sums[i],
                     {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[0], pairs[1], 0x7632),
                      __byte_perm(pairs[2], pairs[3], 0x5410), __byte_perm(pairs[2], pairs[3], 0x7632)},
                     by_query);
    }
  }

#pragma unroll
  for (int q = 0; q < 2; ++q) {
    const float total[1] = {softmaxes[q].total};
    softmaxes[q].total = SumEach<8, 4>(total);
    if (task.first + 2 * t + q >= task.group.count) continue;
    const float factor = problem.Finish(own[q], task.split, softmaxes[q]);
#pragma unroll
    for (int run = 0; run < kDim / 64; ++run) {
      Slice<float, 8> slice;
#pragma unroll
      for (int d = 0; d < 8; ++d) slice.elements[d] = sums[4 * run + d / 2][d % 2 * 2 + q];
      const int dim = task.first_dim + 64 * run + 8 * g;
      problem.Store(own[q], task.split, dim, slice, factor, problem.GateLogits<8>(own[q], dim));
    }
  }
  if (problem.splits == 1) NoteEnd(problem.times);
}

template <typename Cache, int kDim>
__global__ void __launch_bounds__(kWarps* kWarp, kDim <= 128 ? 3 : 2) AttendInHalves(Problem problem) {
  if constexpr (kHasTensorCores) AttendOneRow<Cache, kDim>(problem);
}

}  // namespace tandem::cuda::attention
