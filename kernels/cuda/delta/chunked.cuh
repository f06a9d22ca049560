// The gated delta rule for a long run, 16 tokens at once on tensor cores (arXiv 2412.06464).
//
// Let the rows of Q, K and V be a chunk's normalised tokens, and M the state. D[i][j] is the decay from token
// j to token i, and 0 for j > i; G[i] is that from the chunk's start. B has the betas on its diagonal.
// For all chunks at once, and then for one after the other:
//     T = D * ((I + B * below the diagonal of K K')^-1 B)      P = D * (Q K')
//     R = T (V - G K M')      O = G Q M' + P R      M = G[15] M + R' diag(D[15]) K
// Each factor is the sum of two halves, which keeps 22 bits. Q, K, T and P are small; the rest are scaled.
#pragma once

#include "kernels/cuda/delta/tokens.cuh"
#include "kernels/cuda/device/tensor_core.cuh"

namespace tandem::cuda::delta {

// A lane's eight floats of a 16 x 16 matrix, each as the sum of two halves.
struct SplitTile {
  uint4 high, low;

  static TANDEM_DEVICE SplitTile Of(const float (&first)[4], const float (&second)[4]) {
    const auto split = [](const float* two) {
      const uint32_t high = PackHalves(two[0], two[1]);
      return uint2{high, PackHalves(two[0] - HalfBits(high), two[1] - HalfBits(high >> 16))};
    };
    const uint2 pairs[4] = {split(first), split(first + 2), split(second), split(second + 2)};
    return {{pairs[0].x, pairs[1].x, pairs[2].x, pairs[3].x},
            {pairs[0].y, pairs[1].y, pairs[2].y, pairs[3].y}};
  }
};

// Adds a times b to the sums of its first eight columns, whose operand is in x and y, and of the others.
TANDEM_DEVICE void MultiplySplit(float (&left)[4], float (&right)[4], const SplitTile& a,
                                 const SplitTile& b) {
  const auto add = [&](uint4 a_part, uint4 b_part) {
    MultiplyHalves(left, a_part, {b_part.x, b_part.y});
    MultiplyHalves(right, a_part, {b_part.z, b_part.w});
  };
  add(a.high, b.high);
  add(a.high, b.low);
  add(a.low, b.high);
}

// A chunk of one key head, in scratch and in shared memory: [high or low part][K, then Q][16 bytes].
struct KeyPlanes {
  using Rows = Swizzled<kMaxDim / 8>;
  static constexpr int kPlaneChunks = 2 * kChunk * kMaxDim / 8;
  uint4 chunks[2 * kPlaneChunks];

  template <bool kTransposed>
  TANDEM_DEVICE SplitTile Load(int first_row, int step) const {
    return {Rows::Load<kTransposed>(chunks, first_row, step),
            Rows::Load<kTransposed>(chunks + kPlaneChunks, first_row, step)};
  }
};

// And of one value head.
struct ChunkRates {
  float t[kChunk][kChunk];
  float p[kChunk][kChunk];
  float from_start[kChunk];
  float to_end[kChunk];
};
static_assert(sizeof(ChunkRates) == sizeof(float) * kChunk * DeltaScratch::kRateFloats);

struct Products {
  float kk[kChunk][kChunk];
  float qk[kChunk][kChunk];
};

// A whole warp calls this. Lanes j and j + 16 take column j.
TANDEM_DEVICE void Solve(Rates own, const Products& products, ChunkRates& out) {
  const int j = LaneId() % kChunk;
  float solved[kChunk];
  float decay = 0;
  float from_start = 1;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const Rates rates = {__shfl_sync(kAllLanes, own.decay, i), __shfl_sync(kAllLanes, own.beta, i)};
    float sum = i == j ? 1 : 0;
#pragma unroll
    for (int m = 0; m < i; ++m) sum = fmaf(-products.kk[i][m], solved[m], sum);
    solved[i] = rates.beta * sum;
    decay = i == j ? 1 : decay * rates.decay;
    if (i <= j) from_start *= rates.decay;
    (LaneId() < kChunk ? out.t : out.p)[i][j] = decay * (LaneId() < kChunk ? solved[i] : products.qk[i][j]);
  }
  out.from_start[j] = from_start;
  out.to_end[j] = decay;
}

// The tokens past a run's end leave the state as it is.
TANDEM_DEVICE void PrepareChunk(const DeltaOp& op, const DeltaScratch& scratch, const RowInfo* row_info) {
  __shared__ float4 convolved[kChunk][kConvolveThreads / 4 + 1];
  __shared__ Norms norms[kChunk];
  __shared__ Products products;
  constexpr int kKeysAt = kMaxDim / 4;
  const ChunkTask task(op, row_info);
  const int thread = static_cast<int>(threadIdx.x);
  task.Convolve(op, [&](int t, float result) {
    reinterpret_cast<float*>(convolved[t])[thread] = t < task.count ? result : 0;
  });
  if (task.value >= 0) return;
  __syncthreads();
#pragma unroll
  for (int t = WarpId(); t < kChunk; t += kConvolveThreads / kWarp) norms[t] = Norms::Of(op, convolved[t]);
  const int i = thread / kChunk;
  const int j = thread % kChunk;
  float kk = 0;
  float qk = 0;
#pragma unroll 8
  for (int four = 0; four < kKeysAt; ++four) {
    kk = Dot(convolved[i][kKeysAt + four], convolved[j][kKeysAt + four], kk);
    qk = Dot(convolved[i][four], convolved[j][kKeysAt + four], qk);
  }
  __syncthreads();
  const float q_scale = norms[i].q_scale * sqrtf(static_cast<float>(op.head_dim));  // To a length of 1.
  products.kk[i][j] = kk * norms[i].k_scale * norms[j].k_scale;
  products.qk[i][j] = qk * q_scale * norms[j].k_scale;
  auto& planes = reinterpret_cast<KeyPlanes*>(scratch.keys)[blockIdx.y * op.key_heads + task.head];
#pragma unroll
  for (int is_query = 0; is_query < 2; ++is_query) {
    const float4* eight = convolved[i] + (is_query != 0 ? 0 : kKeysAt) + 2 * j;
    const float scale = is_query != 0 ? q_scale : norms[i].k_scale;
    const float4 a = eight[0] * scale;
    const float4 b = eight[1] * scale;
    const SplitTile split = SplitTile::Of({a.x, a.y, a.z, a.w}, {b.x, b.y, b.z, b.w});
    planes.chunks[KeyPlanes::Rows::At(is_query * kChunk + i, j)] = split.high;
    planes.chunks[KeyPlanes::kPlaneChunks + KeyPlanes::Rows::At(is_query * kChunk + i, j)] = split.low;
  }
  __syncthreads();
#pragma unroll 1
  for (int head = task.head + WarpId() * op.key_heads; head < op.value_heads;
       head += kConvolveThreads / kWarp * op.key_heads) {
    Solve(j < task.count ? task.RatesOf(op, j, head) : Rates{1, 0}, products,
          reinterpret_cast<ChunkRates*>(scratch.rates)[blockIdx.y * op.value_heads + head]);
  }
}

__global__ void __launch_bounds__(kConvolveThreads)
    PrepareChunks(DeltaOp op, DeltaScratch scratch, const RowInfo* row_info) {
  if constexpr (kHasTensorCores) PrepareChunk(op, scratch, row_info);
}

// Sixteen rows of the state by the chunk's tokens, as the sums of two products.
using TokenTile = float[2][4];

// What lane 4g + t needs of a chunk besides its keys. Its tokens are 2t and 2t + 1 of each eight.
struct LaneInputs {
  TokenTile values, t, p;
  float from_start[2][2], to_end[2][2];
  float whole_decay;

  // `source` is the chunk's first value of the lane's upper row. The lane has `rows` rows of the state.
  TANDEM_DEVICE void Load(const ChunkRates& rates, const float* source, int pitch, int rows, int count) {
    const auto load = [](float* to, const float* from) {
      const float2 two = __ldcg(reinterpret_cast<const float2*>(from) + LaneId() % 4);
      to[0] = two.x;
      to[1] = two.y;
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      load(from_start[half], rates.from_start + 8 * half);
      load(to_end[half], rates.to_end + 8 * half);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = 8 * half + LaneId() % 4 * 2 + i % 2;
        values[half][i] = token < count && i / 2 < rows ? __ldcg(source + token * pitch + i / 2 * 8) : 0;
        if (i % 2 != 0) continue;
        load(t[half] + i, rates.t[8 * half + LaneId() / 4] + 4 * i);
        load(p[half] + i, rates.p[8 * half + LaneId() / 4] + 4 * i);
      }
    }
    whole_decay = __ldcg(rates.from_start + kChunk - 1);
  }
};

// The power of two that a row of the state is kept times, so that it suits halves.
struct RowScale {
  float bound = 0;  // Of the row's elements.
  float scale = 1, inverse = 1;

  // Four lanes call this, each with a bound on what it adds. Returns the factor from the old scale to the
  // new.
  TANDEM_DEVICE float Advance(float decay, float added) {
    added = fmaxf(added, __shfl_xor_sync(kAllLanes, added, 1));
    bound = fmaf(decay, bound, fmaxf(added, __shfl_xor_sync(kAllLanes, added, 2)));
    const float old_inverse = inverse;
    inverse = PowerBelow(fminf(fmaxf(bound, 0x1p-40F), 0x1p60F)) * 0x1p-14F;
    scale = Reciprocal(inverse);
    return scale * old_inverse;
  }
};

// A warp's 16 rows of the state. Element i of four sums belongs to the lane's row i / 2.
struct StateTile {
  float sums[kMaxDim / 8][4];
  RowScale scales[2];

  // Calls visit(two of the lane's sums, their row, their place from the state of the upper row on).
  template <typename Visit>
  TANDEM_DEVICE void ForEachPair(int dims, int rows, Visit visit) {
#pragma unroll
    for (int i = 0; i < kMaxDim / 4; ++i) {
      const int dim = i / 2 * 8 + LaneId() % 4 * 2;
      if (dim < dims && i % 2 < rows) visit(sums[i / 2] + i % 2 * 2, i % 2, i % 2 * 8 * dims + dim);
    }
  }

  // Zeros past `dims`, and past the lane's `rows`.
  TANDEM_DEVICE StateTile(const float* state, int dims, int rows) : sums{} {
    ForEachPair(dims, rows, [&](float* pair, int /*row*/, int at) {
      const float2 two = __ldcg(reinterpret_cast<const float2*>(state + at));
      pair[0] = two.x;
      pair[1] = two.y;
    });
    float largest[2] = {};
    ForEachPair(kMaxDim, 2, [&](const float* pair, int row, int /*at*/) {
      largest[row] = fmaxf(largest[row], fmaxf(fabsf(pair[0]), fabsf(pair[1])));
    });
    const float factors[2] = {scales[0].Advance(0, largest[0]), scales[1].Advance(0, largest[1])};
    ForEachPair(kMaxDim, 2, [&](float* pair, int row, int /*at*/) {
      pair[0] *= factors[row];
      pair[1] *= factors[row];
    });
  }

  TANDEM_DEVICE void Store(float* state, int dims, int rows) {
    ForEachPair(dims, rows, [&](const float* pair, int row, int at) {
      *reinterpret_cast<float2*>(state + at) = {pair[0] * scales[row].inverse, pair[1] * scales[row].inverse};
    });
  }

  // Takes a chunk, and leaves O' in `out`, times the rows' scales.
  TANDEM_DEVICE void Update(const KeyPlanes& planes, const LaneInputs& in, TokenTile& out) {
    TokenTile with_k = {};
#pragma unroll
    for (int step = 0; step < kMaxDim / 16; ++step) {
      const SplitTile state = SplitTile::Of(sums[2 * step], sums[2 * step + 1]);
      MultiplySplit(with_k[0], with_k[1], state, planes.Load<false>(0, step));
      MultiplySplit(out[0], out[1], state, planes.Load<false>(kChunk, step));
    }
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& miss = with_k[i / 4][i % 4];
      miss = fmaf(-in.from_start[i / 4][i % 2], miss * scales[i / 2 % 2].inverse, in.values[i / 4][i % 4]);
      largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], fabsf(miss));
    }
    // An element gains up to 16 of R, each of which is a sum of up to 16 of those.
    const float factors[2] = {scales[0].Advance(in.whole_decay, kChunk * kChunk * largest[0]),
                              scales[1].Advance(in.whole_decay, kChunk * kChunk * largest[1])};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      with_k[i / 4][i % 4] *= scales[i / 2 % 2].scale;
      out[i / 4][i % 4] *= in.from_start[i / 4][i % 2] * factors[i / 2 % 2];
    }
    TokenTile steps = {};
    MultiplySplit(steps[0], steps[1], SplitTile::Of(with_k[0], with_k[1]), SplitTile::Of(in.t[0], in.t[1]));
    MultiplySplit(out[0], out[1], SplitTile::Of(steps[0], steps[1]), SplitTile::Of(in.p[0], in.p[1]));
#pragma unroll
    for (int i = 0; i < 8; ++i) steps[i / 4][i % 4] *= in.to_end[i / 4][i % 2];
    const SplitTile decayed = SplitTile::Of(steps[0], steps[1]);
#pragma unroll
    for (int step = 0; step < kMaxDim / 16; ++step) {
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[2 * step + i / 4][i % 4] *= in.whole_decay * factors[i / 2 % 2];
      MultiplySplit(sums[2 * step], sums[2 * step + 1], decayed, planes.Load<true>(0, step));
    }
  }
};

// x: kTileRows rows of the state; y: the value head. The next chunk is on its way meanwhile.
constexpr int kTileThreads = 4 * kWarp;
constexpr int kTileRows = 4 * 16;

TANDEM_DEVICE void RunChunks(const DeltaOp& op, const DeltaScratch& scratch, RowInfo info) {
  __shared__ __align__(128) KeyPlanes stages[2];
  const int dims = op.head_dim;
  const int head = static_cast<int>(blockIdx.y);
  const int row = static_cast<int>(blockIdx.x) * kTileRows + WarpId() * 16 + LaneId() / 4;
  const int rows = (row < dims ? 1 : 0) + (row + 8 < dims ? 1 : 0);
  const int pitch = op.value_heads * dims;
  float* state = HeadState(op, info.sequence, head) + row * dims;
  StateTile tile(state, info.position > 0 ? dims : 0, rows);
  const float q_scale = rsqrtf(static_cast<float>(dims));
  AwaitPrevious();
  float* out = op.out + head * dims + row;
  LaneInputs next;
  const auto fetch = [&](int chunk) {
    const uint4* from =
        reinterpret_cast<const KeyPlanes*>(scratch.keys)[chunk * op.key_heads + head % op.key_heads].chunks;
#pragma unroll
    for (int i = 0; i < 2 * KeyPlanes::kPlaneChunks; i += kTileThreads)
      StartCopy(stages[chunk % 2].chunks + i + threadIdx.x, from + i + threadIdx.x);
    next.Load(reinterpret_cast<const ChunkRates*>(scratch.rates)[chunk * op.value_heads + head],
              out + static_cast<size_t>(chunk) * kChunk * pitch, pitch, rows, info.run_rows - chunk * kChunk);
  };
  fetch(0);
  SaveHistory(op, info);
#pragma unroll 1
  for (int chunk = 0; chunk * kChunk < info.run_rows; ++chunk) {
    AwaitCopies();
    const LaneInputs inputs = next;
    if ((chunk + 1) * kChunk < info.run_rows) fetch(chunk + 1);
    TokenTile results = {};
    tile.Update(stages[chunk % 2], inputs, results);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int token = chunk * kChunk + i / 4 * 8 + LaneId() % 4 * 2 + i % 2;
      if (token < info.run_rows && i / 2 % 2 < rows)
        out[static_cast<size_t>(token) * pitch + i / 2 % 2 * 8] =
            results[i / 4][i % 4] * (tile.scales[i / 2 % 2].inverse * q_scale);
    }
  }
  tile.Store(state, dims, rows);
}

__global__ void __launch_bounds__(kTileThreads)
    RecurInChunks(DeltaOp op, DeltaScratch scratch, const RowInfo* row_info) {
  if constexpr (kHasTensorCores) RunChunks(op, scratch, row_info[0]);
}

}  // namespace tandem::cuda::delta
