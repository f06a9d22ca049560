// The gated delta rule in one kernel: convolution, norms, gates, state update and read-out.
//
// Work:    a block keeps 32 rows of one head's state in registers, eight lanes to a row, and walks through
//          the tokens. Rows are independent, so blocks never wait for each other.
// Traffic: the state is read once and written once, however many tokens there are.
#include "kernels/cuda/device.cuh"

namespace tandem::cuda {
namespace {

constexpr int kMaxDim = kMaxDeltaHeadDim;
constexpr int kMaxTaps = 8;
constexpr int kRows = 32;
constexpr int kRowLanes = 8;
constexpr int kFours = kMaxDim / 4 / kRowLanes;
constexpr int kThreads = 2 * kMaxDim + kRows;  // One for each channel of q, of k, and of the block's v.
constexpr int kPrefillChunk = 16;

// A token's scalars. The norms of q and k are applied to their dot products instead of to them.
struct Gates {
  float decay, beta, k_scale, q_scale, k_dot_q;
};

// x: the run of rows; y: the value head; z: the sequence's place in the step.
template <int kChunk>
__global__ void __launch_bounds__(kThreads) Delta(DeltaOp op, const RowInfo* row_info, int tokens) {
  __shared__ float4 convolved[kChunk][kThreads / 4];
  __shared__ Gates gates[kChunk];
  LetNextStart();
  const int thread = static_cast<int>(threadIdx.x);
  const int dims = op.head_dim;
  const int head = static_cast<int>(blockIdx.y);
  const int first_row = static_cast<int>(blockIdx.x) * kRows;
  const size_t first_token = static_cast<size_t>(blockIdx.z) * tokens;
  const size_t channels = op.channels();

  const int part = thread / kMaxDim;  // q, k or v.
  const int dim = part < 2 ? thread % kMaxDim : first_row + thread % kMaxDim;
  const bool has_channel = dim < dims;
  const int channel = (part * op.key_heads + (part < 2 ? head % op.key_heads : head)) * dims + dim;
  float taps[kMaxTaps];  // Newest first.
#pragma unroll
  for (int age = 0; age < kMaxTaps; ++age) {
    taps[age] = has_channel && age < op.taps ? __ldg(op.conv + channel * op.taps + op.taps - 1 - age) : 0;
  }
  const float head_decay = __ldg(op.decay + head);
  const float dt_bias = __ldg(op.dt_bias + head);
  // A step's rows arrive by a copy, which no kernel overlaps.
  const RowInfo info = row_info[first_token];
  float* head_state = op.state + (static_cast<size_t>(info.sequence) * op.value_heads + head) * dims * dims;
  if (thread == 0) PrefetchToL2(head_state + first_row * dims, min(kRows, dims - first_row) * dims * 4);
  AwaitPrevious();

  float* history = op.history + info.sequence * op.taps * channels + channel;
  const int slot = info.position % op.taps;
  float window[kMaxTaps] = {};
#pragma unroll
  for (int age = 1; age < kMaxTaps; ++age) {
    const bool present = has_channel && age < op.taps && age <= info.position;
    if (present)
      window[age - 1] = __ldcg(history + (slot >= age ? slot - age : slot - age + op.taps) * channels);
  }
  const int row = thread / kRowLanes;
  const bool has_row = row < kRows && first_row + row < dims;
  const auto four_at = [&](int i) { return i * kRowLanes + thread % kRowLanes; };
  auto* state_row = reinterpret_cast<float4*>(head_state + (first_row + row) * dims);
  float4 state[kFours];
#pragma unroll
  for (int i = 0; i < kFours; ++i) {
    state[i] =
        has_row && four_at(i) * 4 < dims && info.position > 0 ? __ldcg(state_row + four_at(i)) : float4{};
  }

  for (int done = 0; done < tokens; done += kChunk) {
    const int count = min(kChunk, tokens - done);
    const size_t token = first_token + done;
    float inputs[kChunk];
#pragma unroll
    for (int t = 0; t < kChunk; ++t)
      inputs[t] = has_channel && t < count ? __ldcg(op.qkv + (token + t) * channels + channel) : 0;
    if (const int t = thread - 2 * kMaxDim; t >= 0 && t < count) {
      const float a = __ldcg(op.alpha + (token + t) * op.value_heads + head) + dt_bias;
      gates[t].beta = Sigmoid(__ldcg(op.beta + (token + t) * op.value_heads + head));
      gates[t].decay = expf(head_decay * (a > 20 ? a : log1pf(expf(a))));
    }
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      float sum = taps[0] * inputs[t];
#pragma unroll
      for (int age = kMaxTaps - 1; age > 0; --age) {
        sum = fmaf(taps[age], window[age - 1], sum);
        window[age - 1] = age > 1 ? window[age - 2] : inputs[t];
      }
      reinterpret_cast<float*>(convolved[t])[thread] = Silu(sum);
    }
    // One token's slot is one that no block reads. Several blocks share q and k; the first stores them.
    if (kChunk == 1 && has_channel && (part == 2 || (first_row == 0 && head < op.key_heads)))
      history[slot * channels] = inputs[0];
    __syncthreads();

    for (int t = WarpId(); t < count; t += kThreads / kWarp) {
      const float4 q = convolved[t][LaneId()];
      const float4 k = convolved[t][kMaxDim / 4 + LaneId()];
      const float q_squares = WarpSum(Dot(q, q));
      const float k_squares = WarpSum(Dot(k, k));
      const float k_dot_q = WarpSum(Dot(k, q));
      if (LaneId() != 0) continue;
      gates[t].q_scale = rsqrtf(fmaxf(q_squares, op.eps * op.eps) * static_cast<float>(dims));
      gates[t].k_scale = rsqrtf(fmaxf(k_squares, op.eps * op.eps));
      gates[t].k_dot_q = k_dot_q;
    }
    __syncthreads();

    for (int t = 0; t < count && row < kRows; ++t) {
      const Gates gate = gates[t];
      float4 keys[kFours];
      float with_k = 0;
      float with_q = 0;
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        keys[i] = convolved[t][kMaxDim / 4 + four_at(i)];
        state[i] = state[i] * gate.decay;
        with_k = Dot(state[i], keys[i], with_k);
        with_q = Dot(state[i], convolved[t][four_at(i)], with_q);
      }
      with_k = WarpSum(with_k, kRowLanes);
      with_q = WarpSum(with_q, kRowLanes);
      const float value = reinterpret_cast<const float*>(convolved[t])[2 * kMaxDim + row];
      const float step = gate.beta * (value - gate.k_scale * with_k) * gate.k_scale;
#pragma unroll
      for (int i = 0; i < kFours; ++i) state[i] = state[i] + keys[i] * step;
      if (has_row && thread % kRowLanes == 0) {
        op.out[((token + t) * op.value_heads + head) * dims + first_row + row] =
            fmaf(step, gate.k_dot_q, with_q) * gate.q_scale;
      }
    }
    if (kChunk > 1) __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kFours; ++i) {
    if (has_row && four_at(i) * 4 < dims) state_row[four_at(i)] = state[i];
  }
}

// After a prefill step, when no block needs the old history any more. y is the token's age.
__global__ void SaveHistory(DeltaOp op, const RowInfo* row_info, int tokens) {
  AwaitPrevious();
  const size_t channels = op.channels();
  const size_t channel = blockIdx.x * blockDim.x + threadIdx.x;
  const int token = tokens - 1 - static_cast<int>(blockIdx.y);
  if (channel >= channels || token < 0) return;
  const RowInfo info = row_info[token];
  op.history[(info.sequence * op.taps + info.position % op.taps) * channels + channel] =
      op.qkv[token * channels + channel];
}

}  // namespace

void LaunchDelta(Queue& queue, const DeltaOp& op, const Step& step) {
  const int row_runs = CeilDiv(op.head_dim, kRows);
  if (step.phase == Phase::kDecode) {
    Launch(queue, Delta<1>, {dim3(row_runs, op.value_heads, step.rows), kThreads}, op, step.row_info, 1);
    return;
  }
  Launch(queue, Delta<kPrefillChunk>, {dim3(row_runs, op.value_heads), kThreads}, op, step.row_info,
         step.rows);
  Launch(queue, SaveHistory, {dim3(CeilDiv(op.channels(), 256), op.taps), 256}, op, step.row_info, step.rows);
}

}  // namespace tandem::cuda
