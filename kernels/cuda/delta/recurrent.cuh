// The gated delta rule token by token, in float32. Single tokens take one kernel and runs take two, with the
// same bits.
//
// Work:    a block keeps some rows of one head's state in registers, eight lanes to a row. Rows are
//          independent, so blocks never wait for each other.
// Traffic: the state is read once and written once, however many tokens there are.
#pragma once

#include "kernels/cuda/delta/tokens.cuh"

namespace tandem::cuda::delta {

constexpr int kRowLanes = 8;
constexpr int kFours = kMaxDim / 4 / kRowLanes;

// A lane's part of one row of the state.
struct StateRow {
  float4 fours[kFours];

  static TANDEM_DEVICE int At(int i) { return i * kRowLanes + static_cast<int>(threadIdx.x) % kRowLanes; }

  // Zeros past `dims`.
  TANDEM_DEVICE void Load(const float* row, int dims) {
#pragma unroll
    for (int i = 0; i < kFours; ++i)
      fours[i] = At(i) * 4 < dims ? __ldcg(reinterpret_cast<const float4*>(row) + At(i)) : float4{};
  }

  TANDEM_DEVICE void Store(float* row, int dims) const {
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      if (At(i) * 4 < dims) reinterpret_cast<float4*>(row)[At(i)] = fours[i];
    }
  }
};

// A whole warp calls this. Takes a token's value for each row, and leaves the row's output in its place.
template <int kRows>
TANDEM_DEVICE void Update(StateRow (&rows)[kRows], Rates rates, Norms norms, const float4* convolved,
                          float (&values)[kRows]) {
  float4 keys[kFours];
  float with_k[kRows] = {};
  float with_q[kRows] = {};
#pragma unroll
  for (int i = 0; i < kFours; ++i) {
    keys[i] = convolved[kMaxDim / 4 + StateRow::At(i)];
    const float4 query = convolved[StateRow::At(i)];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      with_k[row] = Dot(rows[row].fours[i], keys[i], with_k[row]);
      with_q[row] = Dot(rows[row].fours[i], query, with_q[row]);
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    with_k[row] = WarpSum(with_k[row], kRowLanes);
    with_q[row] = WarpSum(with_q[row], kRowLanes);
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float step =
        fmaf(-rates.decay * norms.k_scale, with_k[row], values[row]) * (rates.beta * norms.k_scale);
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const float4 kept = rows[row].fours[i] * rates.decay;
      rows[row].fours[i] = {fmaf(keys[i].x, step, kept.x), fmaf(keys[i].y, step, kept.y),
                            fmaf(keys[i].z, step, kept.z), fmaf(keys[i].w, step, kept.w)};
    }
    values[row] = fmaf(step, norms.k_dot_q, with_q[row] * rates.decay) * norms.q_scale;
  }
}

// Runs of one token. x: `rows` rows of the state; y: the value head; z: the row of the step.
constexpr int kDecodeThreads = 512;
__global__ void __launch_bounds__(kDecodeThreads, HalfSmBlocks())
    Decode(DeltaOp op, const RowInfo* row_info, int rows, bool early, bool prefetches, OpTimes* times) {
  constexpr int kPassRows = kDecodeThreads / kRowLanes;
  __shared__ float4 convolved[kDecodeThreads / 4];
  __shared__ Rates rates;
  if (early) LetNextStart();
  const int thread = static_cast<int>(threadIdx.x);
  const int dims = op.head_dim;
  const int head = static_cast<int>(blockIdx.y);
  const int first_row = static_cast<int>(blockIdx.x) * rows;
  const int token = static_cast<int>(blockIdx.z);
  // A step's rows arrive by a copy, which no kernel overlaps. The state and the history are older still.
  const RowInfo info = row_info[token];
  const int slot = info.position % op.taps;
  float* state = HeadState(op, info.sequence, head) + first_row * dims;
  if (prefetches && thread == 0) PrefetchToL2(state, rows * dims * 4);
  // A channel of q, of k, or of v for the block's rows. Several blocks share q and k; the first keeps their
  // history.
  const int part = min(thread / kMaxDim, 2);
  const int dim = thread - part * kMaxDim + (part < 2 ? 0 : first_row);
  Channel channel(op, (part * op.key_heads + (part < 2 ? head % op.key_heads : head)) * dims + dim,
                  dim < dims && thread < 2 * kMaxDim + rows);
  const bool stores = channel.present && (part == 2 || (first_row == 0 && head < op.key_heads));
  const float head_decay = __ldg(op.decay + head);
  const float dt_bias = __ldg(op.dt_bias + head);
  channel.Recall(op, info.sequence, info.position);
  const auto load = [&](int row) {
    StateRow loaded;
    loaded.Load(state + row * dims, row < rows && info.position > 0 ? dims : 0);
    return loaded;
  };
  StateRow first = load(thread / kRowLanes);
  const bool sets_rates = thread == kDecodeThreads - 1;  // It has no channel.
  const int at = token * op.value_heads + head;
  const float* source = sets_rates ? op.alpha + at : op.qkv + token * op.channels() + channel.index;
  AwaitPrevious();
  const float input = channel.present || sets_rates ? __ldcg(source) : 0;
  const float beta = sets_rates ? __ldcg(op.beta + at) : 0;
  if (!early) LetNextStart();
  NoteBegin(times);

  if (sets_rates) rates = Rates::Of(input + dt_bias, beta, head_decay);
  reinterpret_cast<float*>(convolved)[thread] = channel.Convolve(input);
  if (stores) *channel.History(op, info.sequence, slot, 0) = input;  // No block reads this slot.
  StateRow second = load(kPassRows + thread / kRowLanes);
  __syncthreads();

  const Norms norms = Norms::Of(op, convolved);
  const auto update = [&](const StateRow& state_row, int pass) {
    if (pass * kPassRows + WarpId() * (kWarp / kRowLanes) >= rows) return;
    const int row = pass * kPassRows + thread / kRowLanes;
    StateRow updated[1] = {state_row};
    float value[1] = {reinterpret_cast<const float*>(convolved)[2 * kMaxDim + row]};
    Update(updated, rates, norms, convolved, value);
    updated[0].Store(state + row * dims, dims);
    if (thread % kRowLanes == 0) op.out[(token * op.value_heads + head) * dims + first_row + row] = value[0];
  };
  update(first, 0);
  update(second, 1);
  NoteEnd(times);
}

// All that does not depend on the state, as ChunkTask shares it out.
__global__ void __launch_bounds__(kConvolveThreads, 3)
    Convolve(DeltaOp op, DeltaScratch scratch, const RowInfo* row_info) {
  __shared__ float4 convolved[kChunk][kConvolveThreads / 4];
  const ChunkTask task(op, row_info);
  if (task.count <= 0) return;
  const int pitch = op.key_heads * kConvolveThreads;
  float* keys = scratch.keys + task.token * pitch + task.head * kConvolveThreads + threadIdx.x;
  task.Convolve(op, [&](int t, float result) {
    reinterpret_cast<float*>(convolved[t])[threadIdx.x] = result;
    if (t < task.count) keys[t * pitch] = result;
  });
  if (task.value < 0) {
    __syncthreads();
#pragma unroll 1
    for (int t = WarpId(); t < task.count; t += kConvolveThreads / kWarp)
      reinterpret_cast<Norms*>(scratch.norms)[(task.token + t) * op.key_heads + task.head] =
          Norms::Of(op, convolved[t]);
    return;
  }
  const int threads = (static_cast<int>(gridDim.x) - op.key_heads) * kConvolveThreads;
#pragma unroll 1
  for (int i = task.value; i < task.count * op.value_heads; i += threads)
    reinterpret_cast<Rates*>(scratch.rates)[task.token * op.value_heads + i] =
        task.RatesOf(op, i / op.value_heads, i % op.value_heads);
}

// The state, token by token, while the next chunk is on its way. Each read of q and k serves two rows.
// x: kRecurRows rows of the state; y: the value head.
constexpr int kRecurRows = 32;
constexpr int kRecurThreads = kRecurRows / 2 * kRowLanes;

// Unrolled, a token's reads and sums fill the waits of the one before. A K80 has other warps for that.
#if __CUDA_ARCH__ >= 500
constexpr int kTokensAtOnce = 4;
#else
constexpr int kTokensAtOnce = 1;
#endif

struct Chunk {
  float4 convolved[kChunk][kConvolveThreads / 4];
  float4 values[kChunk][kRecurRows / 4];
  Norms norms[kChunk];
  Rates rates[kChunk];
};

// A thread's part of that.
struct ChunkPart {
  static constexpr int kRowFours = kConvolveThreads / 4;
  static constexpr int kPassTokens = kRecurThreads / kRowFours;
  float4 convolved[kChunk / kPassTokens];
  float4 values;
  float4 norms;
  float2 rates;

  // From the step's row `first` on; none past `last`.
  TANDEM_DEVICE void Load(const DeltaOp& op, const DeltaScratch& scratch, int first, int last) {
    const uint32_t thread = threadIdx.x;
    const uint32_t head = blockIdx.y;
    const auto key_head = [&](uint32_t token) {
      return min(first + token, last) * op.key_heads + head % op.key_heads;
    };
    const auto value_head = [&](uint32_t token) { return min(first + token, last) * op.value_heads + head; };
#pragma unroll
    for (int i = 0; i < kChunk / kPassTokens; ++i) {
      convolved[i] =
          __ldcg(reinterpret_cast<const float4*>(scratch.keys) +
                 (key_head(i * kPassTokens + thread / kRowFours) * kRowFours + thread % kRowFours));
    }
    values = LoadAligned(op.out + value_head(thread / kRowLanes) * op.head_dim,
                         static_cast<int>(blockIdx.x * kRecurRows + thread % kRowLanes * 4), op.head_dim);
    norms = __ldcg(reinterpret_cast<const float4*>(scratch.norms) + key_head(thread % kChunk));
    rates = __ldcg(reinterpret_cast<const float2*>(scratch.rates) + value_head(thread % kChunk));
  }

  TANDEM_DEVICE void Store(Chunk& chunk) const {
    const uint32_t thread = threadIdx.x;
#pragma unroll
    for (int i = 0; i < kChunk / kPassTokens; ++i)
      chunk.convolved[i * kPassTokens + thread / kRowFours][thread % kRowFours] = convolved[i];
    chunk.values[thread / kRowLanes][thread % kRowLanes] = values;
    chunk.norms[thread % kChunk] = {norms.x, norms.y, norms.z};
    chunk.rates[thread % kChunk] = {rates.x, rates.y};
  }
};

__global__ void __launch_bounds__(kRecurThreads)
    Recur(DeltaOp op, DeltaScratch scratch, const RowInfo* row_info) {
  __shared__ Chunk chunk;
  const RowInfo info = row_info[blockIdx.z];
  if (info.run_rows == 0) return;
  if (info.run_rows <= kChunk) LetNextStart();
  const int dims = op.head_dim;
  const int head = static_cast<int>(blockIdx.y);
  const int pair = static_cast<int>(threadIdx.x) / kRowLanes;
  const int row = static_cast<int>(blockIdx.x) * kRecurRows + 2 * pair;
  const bool writes = row < dims && threadIdx.x % kRowLanes == 0;
  float* state = HeadState(op, info.sequence, head) + row * dims;
  StateRow rows[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) rows[i].Load(state + i * dims, row < dims && info.position > 0 ? dims : 0);
  const int first = static_cast<int>(blockIdx.z);
  const int end = first + info.run_rows;
  float* out = op.out + (static_cast<size_t>(first) * op.value_heads + head) * dims + row;
  AwaitPrevious();
  ChunkPart next;
  next.Load(op, scratch, first, end - 1);
  SaveHistory(op, info);
#pragma unroll 1
  for (int token = first; token < end; token += kChunk) {
    __syncthreads();
    next.Store(chunk);
    __syncthreads();
    if (token + kChunk < end) next.Load(op, scratch, token + kChunk, end - 1);
#pragma unroll kTokensAtOnce
    for (int t = 0; t < min(kChunk, end - token); ++t, out += op.value_heads * dims) {
      const float2 two = reinterpret_cast<const float2*>(chunk.values[t])[pair];
      float values[2] = {two.x, two.y};
      Update(rows, chunk.rates[t], chunk.norms[t], chunk.convolved[t], values);
      if (writes) *reinterpret_cast<float2*>(out) = {values[0], values[1]};
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) rows[i].Store(state + i * dims, row < dims ? dims : 0);
}

}  // namespace tandem::cuda::delta
