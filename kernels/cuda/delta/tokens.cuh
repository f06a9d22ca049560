// What the delta rule does for a token before it touches the state: convolution, norms and gates.
#pragma once

#include "kernels/cuda/device/stopwatch.cuh"

namespace tandem::cuda::delta {

constexpr int kMaxDim = kMaxDeltaHeadDim;
constexpr int kMaxTaps = 8;

// A token's scalars for a value head.
struct alignas(8) Rates {
  float decay, beta;

  static TANDEM_DEVICE Rates Of(float alpha, float beta_logit, float head_decay) {
    return {expf(head_decay * (alpha > 20 ? alpha : log1pf(expf(alpha)))), Sigmoid(beta_logit)};
  }
};

// And for a key head. The norms of q and k are applied to their dot products instead of to them.
struct alignas(16) Norms {
  float k_scale, q_scale, k_dot_q;

  // A whole warp calls this. `convolved` has q, then k.
  static TANDEM_DEVICE Norms Of(const DeltaOp& op, const float4* convolved) {
    const float4 q = convolved[LaneId()];
    const float4 k = convolved[kMaxDim / 4 + LaneId()];
    return {rsqrtf(fmaxf(WarpSum(Dot(k, k)), op.eps * op.eps)),
            rsqrtf(fmaxf(WarpSum(Dot(q, q)), op.eps * op.eps) * static_cast<float>(op.head_dim)),
            WarpSum(Dot(k, q))};
  }
};

// The channel that a thread convolves.
struct Channel {
  bool present;
  int index;
  float taps[kMaxTaps];         // Newest first.
  float window[kMaxTaps] = {};  // The inputs before the current one, likewise.

  TANDEM_DEVICE Channel(const DeltaOp& op, int index, bool present) : present(present), index(index) {
#pragma unroll
    for (int age = 0; age < kMaxTaps; ++age)
      taps[age] = present && age < op.taps ? __ldg(op.conv + index * op.taps + op.taps - 1 - age) : 0;
  }

  // Where the input of `age` positions before is kept; `slot` is the current one's.
  TANDEM_DEVICE float* History(const DeltaOp& op, int sequence, int slot, int age) const {
    return op.history + sequence * op.sequence_floats +
           ((slot >= age ? slot - age : slot - age + op.taps) * op.channels() + index);
  }

  // For the token at `position`. The `newer` inputs before its own, at `input`, are not in the history yet.
  TANDEM_DEVICE void Recall(const DeltaOp& op, int sequence, int position, const float* input = nullptr,
                            int newer = 0) {
    const int slot = position % op.taps;
#pragma unroll
    for (int age = 1; age < kMaxTaps; ++age) {
      if (present && age < op.taps && age <= position)
        window[age - 1] =
            __ldcg(age <= newer ? input - age * op.channels() : History(op, sequence, slot, age));
    }
  }

  TANDEM_DEVICE float Convolve(float input) {
    float sum = taps[0] * input;
#pragma unroll
    for (int age = kMaxTaps - 1; age > 0; --age) {
      sum = fmaf(taps[age], window[age - 1], sum);
      window[age - 1] = age > 1 ? window[age - 2] : input;
    }
    return Silu(sum);
  }
};

TANDEM_DEVICE float* HeadState(const DeltaOp& op, int sequence, int head) {
  return op.state + sequence * op.sequence_floats + head * op.head_dim * op.head_dim;
}

// Runs go kChunk tokens at a time. In their kernels, z is the row of the step, at which a run may start.
constexpr int kChunk = DeltaScratch::kChunk;
constexpr int kConvolveThreads = 2 * kMaxDim;

// A block's share of the convolution. x: a key head or, after those, a run of value channels; y: the chunk.
struct ChunkTask {
  RowInfo info;
  int done;      // Tokens of the run before the chunk.
  int count;     // Not above 0 if the block has nothing to do.
  size_t token;  // The chunk's first row of the step.
  int head;
  int value;  // The thread's channel among the values; negative in a key head.

  TANDEM_DEVICE ChunkTask(const DeltaOp& op, const RowInfo* row_info)
      : info(row_info[blockIdx.z]),
        done(static_cast<int>(blockIdx.y) * kChunk),
        count(min(kChunk, info.run_rows - done)),
        token(blockIdx.z + done),
        head(static_cast<int>(blockIdx.x)),
        value((head - op.key_heads) * kConvolveThreads + static_cast<int>(threadIdx.x)) {}

  // Waits for the previous kernel. Values go to `op.out`. In a key head, it calls keep(token of the chunk,
  // result) for the thread's channel of q or, after those, of k.
  template <typename Keep>
  TANDEM_DEVICE void Convolve(const DeltaOp& op, Keep keep) const {
    const int thread = static_cast<int>(threadIdx.x);
    const int width = op.value_heads * op.head_dim;
    Channel channel(op,
                    value < 0 ? (thread / kMaxDim * op.key_heads + head) * op.head_dim + thread % kMaxDim
                              : 2 * op.key_heads * op.head_dim + value,
                    value < 0 ? thread % kMaxDim < op.head_dim : value < width);
    const float* source = op.qkv + token * op.channels() + channel.index;
    AwaitPrevious();
    // Blocks that start on a busy die crowd into the multiprocessors that come free first.
    if (gridDim.y == 1) LetNextStart();
    channel.Recall(op, info.sequence, info.position + done, source, done);
    float inputs[kChunk];
#pragma unroll
    for (int t = 0; t < kChunk; ++t)
      inputs[t] = channel.present && t < count ? __ldcg(source + t * op.channels()) : 0;
    float* out = op.out + token * width + value;
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      const float result = channel.Convolve(inputs[t]);
      if (value < 0) {
        keep(t, result);
      } else if (t < count && channel.present) {
        out[t * width] = result;
      }
    }
  }

  TANDEM_DEVICE Rates RatesOf(const DeltaOp& op, int t, int value_head) const {
    const size_t at = (token + t) * op.value_heads + value_head;
    return Rates::Of(__ldcg(op.alpha + at) + __ldg(op.dt_bias + value_head), __ldcg(op.beta + at),
                     __ldg(op.decay + value_head));
  }
};

// All of a run's blocks call this, once nothing needs the old history.
TANDEM_DEVICE void SaveHistory(const DeltaOp& op, RowInfo info) {
  const int channels = op.channels();
  const int threads = static_cast<int>(gridDim.x * gridDim.y * blockDim.x);
  const int count = min(op.taps, info.run_rows) * channels;
#pragma unroll 1
  for (int i = static_cast<int>((blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x); i < count;
       i += threads) {
    const int token = info.run_rows - 1 - i / channels;
    op.history[info.sequence * op.sequence_floats + (info.position + token) % op.taps * channels +
               i % channels] =
        __ldcg(op.qkv + static_cast<size_t>(blockIdx.z + token) * channels + i % channels);
  }
}

}  // namespace tandem::cuda::delta
