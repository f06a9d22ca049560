// What attention's kernels share: which keys a query sees, how they are split, and how a result is written.
//
// A query is row * heads + head. Scores are in powers of two.
#pragma once

#include "kernels/cuda/attention/kv_cache.cuh"
#include "kernels/cuda/device/stopwatch.cuh"

namespace tandem::cuda::attention {

constexpr float kNoScore = -1e30F;
constexpr int kKeyAlignment = 32;  // Of the first key that is read. No kernel takes more at once.
static_assert(kPageTokens % kKeyAlignment == 0, "keys that are taken at once lie in one page");

// A longer head is shared by two neighbouring warps, each with up to this many of its dimensions.
constexpr int kWarpDims = 256;
constexpr int WarpsOfHead(int dims) { return CeilDiv(dims, kWarpDims); }

// A whole block of up to kWarps calls this, and both warps of a head get the same bits.
template <int kWarps, int kCount>
TANDEM_DEVICE void AddOtherWarp(float* scores) {
  __shared__ float all[kWarps][kCount][kWarp];
#pragma unroll
  for (int i = 0; i < kCount; ++i) all[WarpId()][i][LaneId()] = scores[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) scores[i] += all[WarpId() ^ 1][i][LaneId()];
  __syncthreads();
}

// The keys that a run's queries need. The grid is fixed, so that a graph can hold it; how much of it works
// depends on these.
struct KeySpan {
  int begin, end;
  int split_keys;

  TANDEM_DEVICE int Splits() const { return CeilDiv(end - begin, split_keys); }
  TANDEM_DEVICE int Begin(int split) const { return begin + split * split_keys; }
};

// A running softmax.
struct Softmax {
  float top = kNoScore;
  float total = 0;  // Of the exponentials, relative to `top`.
};

struct Problem {
  AttentionOp op;
  AttentionScratch scratch;
  const RowInfo* row_info;
  int run_rows;  // Rows that share their keys: all, or one.
  int splits;
  int key_step;  // Keys that are taken at once; a power of two.
  bool halves;   // The queries are.
  bool prefetches;
  OpTimes* times;

  TANDEM_DEVICE int FirstKey(int position) const {
    return op.window > 0 ? max(0, position + 1 - op.window) : 0;
  }
  TANDEM_DEVICE int FirstRead(int position) const { return FirstKey(position) & ~(kKeyAlignment - 1); }

  TANDEM_DEVICE KeySpan Keys(int run) const {
    const int position = row_info[run * run_rows].position;
    const int begin = FirstRead(position);
    const int count = position + run_rows - begin;
    const int even = max(count <= 512 ? 8 : 32, CeilDiv(count, splits));
    return {begin, begin + count, (even + key_step - 1) & -key_step};
  }

  TANDEM_DEVICE float GateLogit(size_t query, int dim) const {
    return op.gated ? op.q[(2 * query + 1) * op.head_dim + dim] : 0;
  }
  TANDEM_DEVICE float Gate(float logit) const { return op.gated ? Sigmoid(logit) : 1; }

  // What a query's sums over all its keys are multiplied by.
  TANDEM_DEVICE float Normalizer(int query, Softmax softmax) const {
    if (op.sinks != nullptr)
      softmax.total += Exp2(op.sinks[query % op.heads] * static_cast<float>(M_LOG2E) - softmax.top);
    return __fdividef(1, softmax.total);
  }

  // Ends a split's work for a query, and returns the `factor` for Store.
  TANDEM_DEVICE float Finish(int query, int split, Softmax softmax) const {
    if (splits == 1) return Normalizer(query, softmax);
    reinterpret_cast<float2*>(scratch.stats)[query * splits + split] = {softmax.top, softmax.total};
    return 1;
  }

  // For Store, whose writes the compiler does not let these loads pass.
  template <int kDims>
  TANDEM_DEVICE Slice<float, kDims> GateLogits(size_t query, int dim) const {
    if (splits > 1 || !op.gated || dim >= op.head_dim) return {};
    return *reinterpret_cast<const Slice<float, kDims>*>(op.q + (2 * query + 1) * op.head_dim + dim);
  }

  // Writes the sums from `dim` on: as the result or, for Join, as they are.
  template <int kDims>
  TANDEM_DEVICE void Store(size_t query, int split, int dim, Slice<float, kDims> sums, float factor,
                           Slice<float, kDims> gate_logits) const {
    if (dim >= op.head_dim) return;
    if (splits == 1) {
#pragma unroll
      for (int i = 0; i < kDims; ++i) sums.elements[i] *= factor * Gate(gate_logits[i]);
    }
    float* out = (splits == 1 ? op.out : scratch.sums) + (query * splits + split) * op.head_dim;
    *reinterpret_cast<Slice<float, kDims>*>(out + dim) = sums;
  }
};

// A run's queries that share a KV head, numbered row by row.
struct QueryGroup {
  int first_row, first_head, heads, count;

  TANDEM_DEVICE QueryGroup(const Problem& problem, int run, int kv_head) {
    const AttentionOp& op = problem.op;
    first_row = run * problem.run_rows;
    first_head = max(0, kv_head * op.group_size - op.group_offset);
    heads = min(op.heads, (kv_head + 1) * op.group_size - op.group_offset) - first_head;
    count = problem.run_rows * heads;
  }

  // Past the end, the last query stands in.
  TANDEM_DEVICE int Row(int index) const { return first_row + min(index, count - 1) / heads; }
  TANDEM_DEVICE int Query(const Problem& problem, int index) const {
    return Row(index) * problem.op.heads + first_head + min(index, count - 1) % heads;
  }
};

}  // namespace tandem::cuda::attention
