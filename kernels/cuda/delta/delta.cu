// The gated delta rule: convolution, norms, gates, state update and read-out. Single tokens take one kernel and
// runs take two, with the same bits.
//
// Work:    a block keeps some rows of one head's state in registers, eight lanes to a row. Rows are
//          independent, so blocks never wait for each other.
// Traffic: the state is read once and written once, however many tokens there are.
#include <algorithm>

#include "kernels/cuda/device/stopwatch.cuh"
#include "kernels/row_slice.h"

namespace tandem::cuda {
namespace {

constexpr int kMaxDim = kMaxDeltaHeadDim;
constexpr int kMaxTaps = 8;
constexpr int kRowLanes = 8;
constexpr int kFours = kMaxDim / 4 / kRowLanes;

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
            rsqrtf(fmaxf(WarpSum(Dot(q, q)), op.eps * op.eps) * static_cast<float>(op.head_dim)), WarpSum(Dot(k, q))};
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
  TANDEM_DEVICE void Recall(const DeltaOp& op, int sequence, int position, const float* input = nullptr, int newer = 0) {
    const int slot = position % op.taps;
#pragma unroll
    for (int age = 1; age < kMaxTaps; ++age) {
      if (present && age < op.taps && age <= position)
        window[age - 1] = __ldcg(age <= newer ? input - age * op.channels() : History(op, sequence, slot, age));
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
TANDEM_DEVICE void Update(StateRow (&rows)[kRows], Rates rates, Norms norms, const float4* convolved, float (&values)[kRows]) {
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
    const float step = fmaf(-rates.decay * norms.k_scale, with_k[row], values[row]) * (rates.beta * norms.k_scale);
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const float4 kept = rows[row].fours[i] * rates.decay;
      rows[row].fours[i] = {fmaf(keys[i].x, step, kept.x), fmaf(keys[i].y, step, kept.y), fmaf(keys[i].z, step, kept.z),
                            fmaf(keys[i].w, step, kept.w)};
    }
    values[row] = fmaf(step, norms.k_dot_q, with_q[row] * rates.decay) * norms.q_scale;
  }
}

TANDEM_DEVICE float* HeadState(const DeltaOp& op, int sequence, int head) {
  return op.state + sequence * op.sequence_floats + head * op.head_dim * op.head_dim;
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
  // A channel of q, of k, or of v for the block's rows. Several blocks share q and k; the first keeps their history.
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

// Runs of any length go kChunk tokens at a time. In both kernels, z is the row of the step, at which a run may
// start.
constexpr int kChunk = 16;

// All that does not depend on the state. Values go to `out`, and the rest to scratch memory.
// x: a key head or, after those, a run of value channels; y: the chunk.
constexpr int kConvolveThreads = 2 * kMaxDim;
__global__ void __launch_bounds__(kConvolveThreads) Convolve(DeltaOp op, DeltaScratch scratch, const RowInfo* row_info) {
  __shared__ float4 convolved[kChunk][kConvolveThreads / 4];
  LetNextStart();
  const RowInfo info = row_info[blockIdx.z];
  const int done = static_cast<int>(blockIdx.y) * kChunk;
  const int count = min(kChunk, info.run_rows - done);
  if (count <= 0) return;
  const int thread = static_cast<int>(threadIdx.x);
  const int head = static_cast<int>(blockIdx.x);
  const int width = op.value_heads * op.head_dim;
  const int value = (head - op.key_heads) * kConvolveThreads + thread;
  const bool has_keys = head < op.key_heads;
  Channel channel(op,
                  has_keys ? (thread / kMaxDim * op.key_heads + head) * op.head_dim + thread % kMaxDim
                           : 2 * op.key_heads * op.head_dim + value,
                  has_keys ? thread % kMaxDim < op.head_dim : value < width);
  const size_t token = blockIdx.z + done;
  const float* source = op.qkv + token * op.channels() + channel.index;
  AwaitPrevious();
  channel.Recall(op, info.sequence, info.position + done, source, done);
  float inputs[kChunk];
#pragma unroll
  for (int t = 0; t < kChunk; ++t) inputs[t] = channel.present && t < count ? __ldcg(source + t * op.channels()) : 0;
  const int pitch = has_keys ? op.key_heads * kConvolveThreads : width;
  float* out = (has_keys ? scratch.keys + head * kConvolveThreads + thread : op.out + value) + token * pitch;
#pragma unroll
  for (int t = 0; t < kChunk; ++t) {
    const float result = channel.Convolve(inputs[t]);
    reinterpret_cast<float*>(convolved[t])[thread] = result;
    if (t < count && (has_keys || channel.present)) out[t * pitch] = result;
  }
  if (has_keys) {
    __syncthreads();
#pragma unroll 1
    for (int t = WarpId(); t < count; t += kConvolveThreads / kWarp)
      reinterpret_cast<Norms*>(scratch.norms)[(token + t) * op.key_heads + head] = Norms::Of(op, convolved[t]);
    return;
  }
#pragma unroll 1
  for (int i = value; i < count * op.value_heads; i += RoundUp(width, kConvolveThreads)) {
    const size_t at = token * op.value_heads + i;
    const int its_head = i % op.value_heads;
    reinterpret_cast<Rates*>(scratch.rates)[at] =
        Rates::Of(__ldcg(op.alpha + at) + __ldg(op.dt_bias + its_head), __ldcg(op.beta + at), __ldg(op.decay + its_head));
  }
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
    const auto key_head = [&](uint32_t token) { return min(first + token, last) * op.key_heads + head % op.key_heads; };
    const auto value_head = [&](uint32_t token) { return min(first + token, last) * op.value_heads + head; };
#pragma unroll
    for (int i = 0; i < kChunk / kPassTokens; ++i) {
      convolved[i] = __ldcg(reinterpret_cast<const float4*>(scratch.keys) +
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

// All of a run's blocks call this, once nothing needs the old history.
TANDEM_DEVICE void SaveHistory(const DeltaOp& op, RowInfo info) {
  const int channels = op.channels();
  const int threads = static_cast<int>(gridDim.x * gridDim.y) * kRecurThreads;
  const int count = min(op.taps, info.run_rows) * channels;
#pragma unroll 1
  for (int i = static_cast<int>((blockIdx.y * gridDim.x + blockIdx.x) * kRecurThreads + threadIdx.x); i < count; i += threads) {
    const int token = info.run_rows - 1 - i / channels;
    op.history[info.sequence * op.sequence_floats + (info.position + token) % op.taps * channels + i % channels] =
        __ldcg(op.qkv + static_cast<size_t>(blockIdx.z + token) * channels + i % channels);
  }
}

__global__ void __launch_bounds__(kRecurThreads) Recur(DeltaOp op, DeltaScratch scratch, const RowInfo* row_info) {
  __shared__ Chunk chunk;
  const RowInfo info = row_info[blockIdx.z];
  if (info.run_rows <= kChunk) LetNextStart();
  if (info.run_rows == 0) return;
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

// Runs start at no more than the first `starts` rows.
void LaunchRuns(Queue& queue, const DeltaOp& op, const Step& step, int starts) {
  if (step.single_rows) {
    // Whole heads repeat the least work; parts of them occupy more of a large die.
    const int heads = op.value_heads * step.rows;
    const int shape = queue.tuning.shape > 0 ? queue.tuning.shape - 1 : (4 * heads <= queue.sms ? 2 : 0);
    const int rows = std::min(op.head_dim, kMaxDim >> shape);
    Launch(queue, Decode, {dim3(op.head_dim / rows, op.value_heads, step.rows), kDecodeThreads}, op,
           step.row_info, rows, queue.tuning.shape > 0 ? queue.tuning.early : shape > 0,
           queue.dependent_launch, step.times);
    return;
  }
  Arena arena(step.scratch);
  const DeltaScratch scratch(arena, op, step.rows);
  const int channel_runs = op.key_heads + CeilDiv(op.value_heads * op.head_dim, kConvolveThreads);
  Launch(queue, Convolve, {dim3(channel_runs, CeilDiv(step.rows, kChunk), starts), kConvolveThreads}, op, scratch, step.row_info);
  Launch(queue, Recur, {dim3(CeilDiv(op.head_dim, kRecurRows), op.value_heads, starts), kRecurThreads}, op, scratch, step.row_info);
}

}  // namespace

void LaunchDelta(Queue& queue, const DeltaOp& op, const Step& step) {
  if (step.is_short()) return LaunchRuns(queue, op, step, step.rows);
  ForEachPart(op, step, [&](const DeltaOp& rows, const Step& part) { LaunchRuns(queue, rows, part, 1); });
}

}  // namespace tandem::cuda
