// Before attention: norms and rotates queries and keys, and appends keys and values to the cache.
#pragma once

#include "kernels/cuda/attention/problem.cuh"
#include "kernels/cuda/matvec/input.cuh"

namespace tandem::cuda::attention {

constexpr int kPrepareWarps = 4;

// The cosine and sine. Angles reach hundreds of thousands of radians, so whole turns are taken off in double.
TANDEM_DEVICE float2 Turn(int position, float frequency) {
  const double half_turns = position * static_cast<double>(frequency) * M_1_PI;
  float2 turn;
  sincospif(static_cast<float>(half_turns - 2 * rint(half_turns / 2)), &turn.y, &turn.x);
  return turn;
}

// A warp per row and head, queries first.
template <typename Cache, int kMaxHeadDim>
__global__ void __launch_bounds__(kPrepareWarps* kWarp) Prepare(Problem problem) {
  constexpr int kPerLane = kMaxHeadDim / kWarp;
  __shared__ float heads[kPrepareWarps][kMaxHeadDim];
  LetNextStart();
  const AttentionOp& op = problem.op;
  const int head = static_cast<int>(blockIdx.y) * kPrepareWarps + WarpId();
  const size_t row = blockIdx.x;
  const int dims = head < op.heads + (op.k != nullptr ? op.kv_heads : 0) ? op.head_dim : 0;
  const bool is_query = head < op.heads;
  const size_t offset = (is_query ? row * op.heads + head : row * op.kv_heads + head - op.heads) * dims;
  const float* source = is_query ? op.q + offset * (op.gated ? 2 : 1) : op.k + offset;
  const float* norm = is_query ? op.q_norm : op.k_norm;
  // A step's rows arrive by a copy, which no kernel overlaps.
  const RowInfo info = problem.row_info[row];
  const size_t page = PageOffset(op, info.sequence, info.position);
  float weights[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int dim = i * kWarp + LaneId();
    weights[i] = norm != nullptr && dim < dims ? __ldg(norm + dim) : 1;
  }
  float2 turns[kPerLane / 2];
#pragma unroll
  for (int i = 0; i < kPerLane / 2; ++i) {
    const int pair = i * kWarp + LaneId();
    turns[i] = pair < op.rope_pairs ? Turn(info.position, __ldg(op.rope_frequencies + pair)) : float2{};
  }
  float growth = 1;
  if (op.growth_period > 0) {
    const int periods = info.position / op.growth_period;
    growth += op.query_growth * __logf(static_cast<float>(1 + periods));
  }
  AwaitPrevious();
  NoteBegin(problem.times);

  float* x = heads[WarpId()];
  float inputs[kPerLane];
  float values[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int dim = i * kWarp + LaneId();
    inputs[i] = dim < dims ? __ldcg(source + dim) : 0;
    values[i] = dim < dims && !is_query ? __ldcg(op.v + offset + dim) : 0;
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    squares = fmaf(inputs[i], inputs[i], squares);
    x[i * kWarp + LaneId()] = inputs[i] * weights[i];
  }
  squares = WarpSum(squares);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kPerLane / 2; ++i) {
    const int pair = i * kWarp + LaneId();
    if (pair >= op.rope_pairs) break;
    float& a = x[op.rope_adjacent ? 2 * pair : pair];
    float& b = x[op.rope_adjacent ? 2 * pair + 1 : pair + op.rope_pairs];
    const float turned = (a * turns[i].x - b * turns[i].y) * op.rope_scale;
    b = (a * turns[i].y + b * turns[i].x) * op.rope_scale;
    a = turned;
  }
  __syncwarp();

  const float scale = norm != nullptr ? RmsScale(squares, dims, op.eps) : 1;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) inputs[i] = x[i * kWarp + LaneId()] * scale;
  if (is_query) {
    float to_score = (op.score_scale > 0 ? op.score_scale : rsqrtf(static_cast<float>(dims))) *
                     static_cast<float>(M_LOG2E) * growth;
    if (problem.halves) {
      float largest = 0;
#pragma unroll
      for (const float input : inputs) largest = fmaxf(largest, fabsf(input));
      const float divisor = HalfDivisor(WarpLargest(largest) * to_score);
      problem.scratch.divisors[row * op.heads + head] = divisor;
      to_score *= Reciprocal(divisor);
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int dim = i * kWarp + LaneId();
      if (dim >= dims) break;
      if (problem.halves) {
        reinterpret_cast<__half*>(problem.scratch.queries)[offset + dim] = inputs[i] * to_score;
      } else {
        problem.scratch.queries[offset + dim] = inputs[i] * to_score;
      }
    }
    return;
  }
  if (op.norms_values) {
    squares = 0;
#pragma unroll
    for (const float value : values) squares = fmaf(value, value, squares);
    const float value_scale = RmsScale(WarpSum(squares), dims, op.eps);
#pragma unroll
    for (float& value : values) value *= value_scale;
  }
  const Cache key_rows(op, op.k_cache + page, head - op.heads);
  const Cache value_rows(op, op.v_cache + page, head - op.heads);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int dim = i * kWarp + LaneId();
    if (dim < dims) {
      key_rows.Store(info.position, dim, inputs[i]);
      value_rows.Store(info.position, dim, values[i]);
    }
  }
}

}  // namespace tandem::cuda::attention
