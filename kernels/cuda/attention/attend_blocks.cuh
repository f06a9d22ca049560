// Attention for a long run, on tensor cores, in the manner of FlashAttention-2 (arXiv 2307.08691).
//
// Work:    a block takes 64 to 256 queries that share a KV head, and one split of their keys. A warp
//          keeps its queries and its sums in registers.
// Traffic: keys and values pass through shared memory, 16 or 32 at a time, while those before are multiplied.
#pragma once

#include "kernels/cuda/attention/problem.cuh"

namespace tandem::cuda::attention {

template <int kDim>
struct BlockShape {
  static constexpr int kWarps = 8;
  static constexpr int kHeadWarps = WarpsOfHead(kDim);
  static constexpr int kTiles = kDim <= 128 ? 2 : 1;  // Of 16 queries, for each warp.
  static constexpr int kQueries = kWarps / kHeadWarps * kTiles * 16;
  static constexpr int kKeys = kKeyAlignment / kHeadWarps;
  static constexpr int kRowChunks = kDim / 8;  // Of 16 bytes.
  static constexpr int kStageChunks = 2 * kKeys * kRowChunks;
  static constexpr size_t kSharedBytes = 2 * kStageChunks * sizeof(uint4);
  static constexpr int kScores = kTiles * kKeys / 2;  // Of a lane.
  static constexpr size_t kAllSharedBytes =
      kSharedBytes + (kHeadWarps - 1) * sizeof(float) * kWarps * kScores * kWarp;
  using Rows = Swizzled<kRowChunks>;
};

// A whole block calls this. Zeros take the place of absent keys and dimensions.
template <int kDim, typename Cache>
TANDEM_DEVICE void StageKeys(const AttentionOp& op, size_t page, int kv_head, int first, int end,
                             uint4* stage) {
  using Shape = BlockShape<kDim>;
  constexpr int kPassRows = Shape::kWarps * kWarp / Shape::kRowChunks;
  const int chunk = static_cast<int>(threadIdx.x % Shape::kRowChunks);
  const int row = static_cast<int>(threadIdx.x / Shape::kRowChunks);
  const bool has_dims = 8 * chunk < op.head_dim;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Cache rows(op, (half == 0 ? op.k_cache : op.v_cache) + page, kv_head);
#pragma unroll
    for (int pass = 0; pass < Shape::kKeys; pass += kPassRows) {
      rows.CopyHalves(first + pass + row, has_dims ? 8 * chunk : 0, has_dims && first + pass + row < end,
                      stage + (half * Shape::kKeys + pass / 8 * 8) * Shape::kRowChunks +
                          Shape::Rows::At(pass % 8 + row, chunk));
    }
  }
}

// A warp's queries. Lane 4g + t has rows g and g + 8 of each tile.
template <int kHeadDim>
struct WarpQueries {
  using Shape = BlockShape<kHeadDim>;
  static constexpr int kDim = kHeadDim / Shape::kHeadWarps;
  static constexpr int kTiles = Shape::kTiles;
  static constexpr int kRows = 2 * kTiles;
  using Scores = float[kTiles][Shape::kKeys / 8][4];

  uint4 queries[kTiles][kDim / 16];
  float sums[kTiles][kDim / 8][4] = {};
  Softmax softmaxes[kRows];
  float divisors[kRows];

  static TANDEM_DEVICE int Index(int first, int row) { return first + 8 * row + LaneId() / 4; }
  static TANDEM_DEVICE int FirstDim() { return WarpId() % Shape::kHeadWarps * kDim; }

  TANDEM_DEVICE WarpQueries(const Problem& problem, const QueryGroup& group, int first) {
    const uint32_t* sources[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const size_t query = group.Query(problem, Index(first, row));
      divisors[row] = __ldcg(problem.scratch.divisors + query);
      sources[row] = reinterpret_cast<const uint32_t*>(problem.scratch.queries) +
                     query * (problem.op.head_dim / 2) + LaneId() % 4;
    }
    const auto load = [&](int row, int dim) {
      return dim < problem.op.head_dim ? __ldca(sources[row] + dim / 2) : 0;
    };
#pragma unroll
    for (int i = 0; i < kTiles * kDim / 16; ++i) {
      const int row = i % kTiles * 2;
      const int dim = FirstDim() + i / kTiles * 16;
      queries[i % kTiles][i / kTiles] = {load(row, dim), load(row + 1, dim), load(row, dim + 8),
                                         load(row + 1, dim + 8)};
    }
  }

  TANDEM_DEVICE void Score(const uint4* keys, Scores& scores) const {
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
#pragma unroll
      for (int key = 0; key < Shape::kKeys; key += 16) {
        const uint4 four = Shape::Rows::template Load<false>(keys + FirstDim() / 8, key, step);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          MultiplyHalves(scores[tile][key / 8], queries[tile][step], {four.x, four.y});
          MultiplyHalves(scores[tile][key / 8 + 1], queries[tile][step], {four.z, four.w});
        }
      }
    }
  }

  // Calls visit(score, its key among the staged ones) for the lane's scores of a row.
  template <typename Visit>
  static TANDEM_DEVICE void ForEachScore(Scores& scores, int row, Visit visit) {
#pragma unroll
    for (int i = 0; i < Shape::kKeys / 4; ++i)
      visit(scores[row / 2][i / 2][row % 2 * 2 + i % 2], i / 2 * 8 + LaneId() % 4 * 2 + i % 2);
  }

  // Turns scores into weights.
  TANDEM_DEVICE void Weigh(Scores& scores) {
    float shrinks[kRows];
    bool shrinks_any = false;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float top = -INFINITY;
      ForEachScore(scores, row, [&](float score, int /*key*/) { top = fmaxf(top, score); });
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
      top = fmaxf(softmaxes[row].top, top * divisors[row]);
      shrinks[row] = Exp2(softmaxes[row].top - top);
      shrinks_any |= top != softmaxes[row].top;
      float total = softmaxes[row].total * shrinks[row];
      ForEachScore(scores, row, [&](float& score, int /*key*/) {
        total += score = Exp2(fmaf(score, divisors[row], -top));
      });
      softmaxes[row] = {top, total};
    }
    if (!__any_sync(kAllLanes, shrinks_any)) return;
#pragma unroll
    for (int i = 0; i < kTiles * kDim / 2; ++i)
      sums[i / 4 % kTiles][i / 4 / kTiles][i % 4] *= shrinks[i / 2 % kRows];
  }

  TANDEM_DEVICE void Add(const uint4* values, const Scores& weights) {
#pragma unroll
    for (int key = 0; key < Shape::kKeys; key += 16) {
      uint4 halves[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const float(&low)[4] = weights[tile][key / 8];
        const float(&high)[4] = weights[tile][key / 8 + 1];
        halves[tile] = {PackHalves(low[0], low[1]), PackHalves(low[2], low[3]), PackHalves(high[0], high[1]),
                        PackHalves(high[2], high[3])};
      }
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) {
        const uint4 four = Shape::Rows::template Load<true>(values + FirstDim() / 8, key, step);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          MultiplyHalves(sums[tile][2 * step], halves[tile], {four.x, four.y});
          MultiplyHalves(sums[tile][2 * step + 1], halves[tile], {four.z, four.w});
        }
      }
    }
  }

  TANDEM_DEVICE void Finish(const Problem& problem, const QueryGroup& group, int first, int split) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Softmax softmax = {softmaxes[row].top, WarpSum(softmaxes[row].total, 4)};
      if (Index(first, row) >= group.count) continue;
      const int query = group.Query(problem, Index(first, row));
      const float factor = problem.Finish(query, split, softmax);
      const int own = FirstDim() + LaneId() % 4 * 2;
      Slice<float, 2> logits[kDim / 8];
#pragma unroll
      for (int dim = 0; dim < kDim; dim += 8) logits[dim / 8] = problem.GateLogits<2>(query, dim + own);
#pragma unroll
      for (int dim = 0; dim < kDim; dim += 8) {
        const float* pair = sums[row / 2][dim / 8] + row % 2 * 2;
        problem.Store<2>(query, split, dim + own, {{pair[0], pair[1]}}, factor, logits[dim / 8]);
      }
    }
  }
};

// The grid's x is the KV head and the split; y the queries.
template <typename Cache, int kDim>
TANDEM_DEVICE void AttendRun(const Problem& problem) {
  using Shape = BlockShape<kDim>;
  using Queries = WarpQueries<kDim>;
  extern __shared__ __align__(128) uint4 stages[];
  const AttentionOp& op = problem.op;
  const int kv_head = static_cast<int>(blockIdx.x) / problem.splits;
  const int split = static_cast<int>(blockIdx.x) % problem.splits;
  const QueryGroup group(problem, 0, kv_head);
  // The last queries have the most keys, so they start first.
  const int block_first =
      (CeilDiv(group.count, Shape::kQueries) - 1 - static_cast<int>(blockIdx.y)) * Shape::kQueries;
  const KeySpan keys = problem.Keys(0);
  if (block_first < 0 || keys.Begin(split) >= keys.end) return;
  const RowInfo run = problem.row_info[0];
  const auto position_of = [&](int index) { return run.position + group.Row(index); };
  const int begin = max(keys.Begin(split), problem.FirstRead(position_of(block_first)));
  const int end = min(keys.Begin(split + 1), position_of(block_first + Shape::kQueries - 1) + 1);
  const int first = block_first + Uniform(WarpId()) / Shape::kHeadWarps * Shape::kTiles * 16;
  const int lowest = position_of(first);
  const int highest = first < group.count ? position_of(first + Shape::kTiles * 16 - 1) : -1;
  size_t page = PageOffset(op, run.sequence, begin);
  AwaitPrevious();

  const auto stage_of = [&](int key) { return stages + key / Shape::kKeys % 2 * Shape::kStageChunks; };
  const auto stage = [&](int key) {
    if (key >= end) return;
    StageKeys<kDim, Cache>(op, page, kv_head, key, end, stage_of(key));
    if (key + Shape::kKeys < end) page = PageOffset(op, run.sequence, key + Shape::kKeys);
  };
  stage(begin);
  Queries queries(problem, group, first);
#pragma unroll 1
  for (int key = begin; key < end; key += Shape::kKeys) {
    AwaitCopies();
    stage(key + Shape::kKeys);
    const bool sees = key <= highest && key + Shape::kKeys > problem.FirstKey(lowest);
    if (!sees && Shape::kHeadWarps == 1) continue;
    typename Queries::Scores scores = {};
    queries.Score(stage_of(key), scores);
    if constexpr (Shape::kHeadWarps > 1) AddOtherWarp<Shape::kWarps, Shape::kScores>(scores[0][0]);
    if (!sees) continue;
    if (key + Shape::kKeys > lowest + 1 || key < problem.FirstKey(highest)) {
#pragma unroll
      for (int row = 0; row < Queries::kRows; ++row) {
        const int position = position_of(Queries::Index(first, row));
        Queries::ForEachScore(scores, row, [&](float& score, int at) {
          if (key + at > position || key + at < problem.FirstKey(position)) score = -INFINITY;
        });
      }
    }
    queries.Weigh(scores);
    queries.Add(stage_of(key) + Shape::kStageChunks / 2, scores);
  }
  queries.Finish(problem, group, first, split);
}

template <typename Cache, int kDim>
__global__ void __launch_bounds__(BlockShape<kDim>::kWarps* kWarp, 1) AttendInBlocks(Problem problem) {
  if constexpr (kHasTensorCores) AttendRun<Cache, kDim>(problem);
}

}  // namespace tandem::cuda::attention
