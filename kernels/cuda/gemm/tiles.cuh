// Products of several rows, straight from the packed weights: dense ones, and each expert with the batches of
// tokens that chose it.
//
// Work:    a block takes a batch and a run of tiles. Where tiles are too few to fill the die, several warps
//          share one and take its slabs in turn.
// Traffic: weights are unpacked in registers, once per batch, and never written out.
// Order:   a token's sums do not depend on the other tokens, or on its place among them.
#pragma once

#include "kernels/cuda/device/stopwatch.cuh"
#include "kernels/cuda/gemm/tile_units.cuh"

namespace tandem::cuda::tiles {

constexpr int kMaxWarps = 8;

// A matrix, and how the blocks from `first_block` on share it.
struct Part {
  TileProduct::Factor factor;
  size_t expert_bytes;
  int slab_bytes;  // 0 for the float types, whose slabs do not lie in one piece.
  int first_block;
  int runs, batches;
  int tokens;     // The most in a batch.
  int way_shift;  // The logarithm of the number of warps that share a tile.
};

struct Job {
  Part parts[TileProduct::kMaxFactors];
  int part_count;
  int rows;
  bool accumulate;
  int rounds_ahead;  // Of the prefetches; 0 for none.
  ExpertOrder order;
  OpTimes* times;
};

// The tokens of a block's batch.
template <int kTokens>
struct Tokens {
  int outputs[kTokens];
  int inputs[kTokens];
  float divisors[kTokens];
};

// A warp's share.
struct Work {
  const std::byte* weights;
  int tile, end_tile;
  int way, way_shift;
  int slabs;
  int tokens, max_tokens;
  const uint4* input;
  int rounds_ahead;

  template <int kTiles>
  TANDEM_DEVICE void Prefetch(int round, int slab_bytes) const {
    const int slab = (round << way_shift) + way;
    if (slab >= slabs) return;
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      if (tile + i < end_tile)
        WarpPrefetchToL2(weights + static_cast<size_t>((tile + i) * slabs + slab) * slab_bytes, slab_bytes);
    }
  }
};

template <typename Format, typename Unit>
TANDEM_DEVICE void MultiplyAll(const Work& work, const int* inputs, uint32_t* table, uint4* staged,
                               Unit& unit) {
  Format weights[Unit::kTiles];
  if constexpr (Format::kQuantized) {
    if constexpr (Format::kTableWords > 0) {
      for (unsigned i = threadIdx.x; i < Format::kTableWords; i += blockDim.x) table[i] = Format::Table()[i];
      for (Format& slab : weights) slab.table = table;
    }
  }
  // The warps of a way stage the slabs that they multiply.
  const int way_chunks = work.max_tokens * Unit::kPitch;
  const auto place = [&](int round) {
    return staged + ((round % Unit::kStages << work.way_shift) + work.way) * way_chunks;
  };
  const auto stage = [&](int round) {
    const int slab = (round << work.way_shift) + work.way;
    if (slab >= work.slabs) return;
    uint4* to = place(round);
    const uint4* from = work.input + slab * Unit::kChunks;
#pragma unroll 2
    for (int token = WarpId() >> work.way_shift; token < work.tokens; token += WarpCount() >> work.way_shift)
      Unit::Stage(to + token * Unit::kPitch, from + static_cast<uint32_t>(inputs[token]));
  };
  if (Unit::kStages > 1) stage(0);
#pragma unroll 1
  for (int round = 0; round << work.way_shift < work.slabs; ++round) {
    const int slab = (round << work.way_shift) + work.way;
#pragma unroll
    for (int i = 0; i < Unit::kTiles; ++i) {
      weights[i].Load(work.weights, min(work.tile + i, work.end_tile - 1), min(slab, work.slabs - 1),
                      work.slabs, Unit::Lane());
    }
    if constexpr (Unit::kStages > 1) {
      if constexpr (Format::kQuantized)
        work.Prefetch<Unit::kTiles>(round + work.rounds_ahead, SlabBytes(Format::Source::kType));
      AwaitCopies();
      stage(round + 1);
    } else {
      __syncthreads();
      stage(round);
      __syncthreads();
    }
    if (slab < work.slabs && work.tile < work.end_tile) unit.Multiply(weights, place(round), work.tokens);
  }
}

// Leaves the sum over the ways in the first.
template <int kResults>
TANDEM_DEVICE void JoinWays(const Work& work, float* shared, float (&results)[kResults]) {
  if (work.way_shift == 0) return;
  float* own = shared + WarpId() * kResults * kWarp + LaneId();
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kResults; ++i) own[i * kWarp] = results[i];
  __syncthreads();
#pragma unroll 1
  for (int way = 1; work.way == 0 && way < 1 << work.way_shift; ++way) {
#pragma unroll
    for (int i = 0; i < kResults; ++i) results[i] += own[(way * kResults + i) * kWarp];
  }
}

struct AnyFormat {};  // The kernel looks at each part's type.

// As many as leave each thread the registers for its slabs and its sums.
template <typename Format, typename Unit>
constexpr int BlocksPerSm() {
  if constexpr (std::is_same_v<Format, AnyFormat>) {
    return 3;
  } else if constexpr (Format::kQuantized) {
    return Format::Source::kWords * Unit::kTiles <= 32 ? 2 : 1;
  } else {
    return 2;
  }
}

template <typename Format, typename Unit>
TANDEM_DEVICE void RunBlock(const Job& job) {
  extern __shared__ uint4 staged[];
  __shared__ Tokens<Unit::kTokens> tokens;
  __shared__ uint32_t table[kMaxTableWords];
  LetNextStart();
  int at = 0;
#pragma unroll
  for (int i = 1; i < TileProduct::kMaxFactors; ++i)
    at = i < job.part_count && static_cast<int>(blockIdx.x) >= job.parts[i].first_block ? i : at;
  const Part& part = job.parts[at];
  const TileProduct::Factor& factor = part.factor;
  const Matrix& matrix = factor.matrix;
  const bool routed = factor.pairs_per_input > 0;
  // Blocks that run together share weights.
  const int member = static_cast<int>(blockIdx.x) - part.first_block;
  const int run = routed ? member % part.runs : member / part.batches;
  const int index = routed ? member / part.runs : member % part.batches;
  const int warp = Uniform(WarpId());
  const int end_row = min(matrix.rows, matrix.end_row);
  Work work = {matrix.data,
               matrix.first_row / kSlabRows + ((run * WarpCount() + warp) >> part.way_shift) * Unit::kTiles,
               CeilDiv(end_row, kSlabRows),
               warp & ((1 << part.way_shift) - 1),
               part.way_shift,
               SlabCount(matrix),
               min(part.tokens, job.rows - index * part.tokens),
               part.tokens,
               static_cast<const uint4*>(factor.input.values),
               job.rounds_ahead};
  ExpertBatch batch = {0, index * part.tokens, work.tokens};
  if (routed) {
    AwaitPrevious();
    const int4 loaded = __ldcg(reinterpret_cast<const int4*>(job.order.batches + index));
    batch = {loaded.x, loaded.y, loaded.z};
    if (batch.pairs == 0) return;
    work.tokens = batch.pairs;
    work.weights += batch.expert * part.expert_bytes;
  }
  if (Unit::kHalves && part.slab_bytes > 0) {
#pragma unroll 1
    for (int round = 0; round < job.rounds_ahead; ++round)
      work.Prefetch<Unit::kTiles>(round, part.slab_bytes);
  }
  if (!routed) AwaitPrevious();
  if (const int token = static_cast<int>(threadIdx.x); token < batch.pairs) {
    const int output = routed ? __ldcg(job.order.pairs + batch.first + token) : batch.first + token;
    const int input = routed ? output / factor.pairs_per_input : output;
    tokens.outputs[token] = output;
    tokens.inputs[token] = input * work.slabs * Unit::kChunks;
    if (Unit::kHalves) StartCopy(&tokens.divisors[token], factor.input.divisors + input);
  }
  __syncthreads();

  Unit unit;
  if constexpr (std::is_same_v<Format, AnyFormat>) {
    WithFormat(matrix.type, [&](auto tag) {
      using Known = typename decltype(tag)::Type;
      if constexpr (!std::is_same_v<Known, Plain<F32>>)
        MultiplyAll<Known>(work, tokens.inputs, table, staged, unit);
    });
  } else {
    MultiplyAll<Format>(work, tokens.inputs, table, staged, unit);
  }
  float results[Unit::kResults];
  unit.Finish(results);
  JoinWays(work, reinterpret_cast<float*>(staged), results);
  if (work.way > 0) return;

  const float* bias = factor.bias != nullptr ? factor.bias + batch.expert * matrix.rows : nullptr;
  // Some results at a time, so that the loads of what they are added to are under way together.
#pragma unroll
  for (int first = 0; first < Unit::kResults; first += 8) {
    float* outs[8];
    float addends[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int token = Unit::TokenOf(first + i);
      const int row = work.tile * kSlabRows + Unit::RowOf(first + i);
      const bool present = token < batch.pairs && row < end_row;
      outs[i] = present ? factor.out + static_cast<size_t>(tokens.outputs[token]) * matrix.rows + row : nullptr;
      addends[i] = (present && job.accumulate ? __ldcg(outs[i]) : 0) + (present && bias != nullptr ? bias[row] : 0);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float divisor = Unit::kHalves ? tokens.divisors[Unit::TokenOf(first + i)] : 1;
      if (outs[i] != nullptr) *outs[i] = fmaf(results[first + i], divisor, addends[i]);
    }
  }
  NoteEnd(job.times);
}

template <typename Format, typename Unit>
__global__ void __launch_bounds__(kMaxWarps* kWarp, BlocksPerSm<Format, Unit>()) Multiply(const Job job) {
  if constexpr (kHasTensorCores || !Unit::kHalves) RunBlock<Format, Unit>(job);
}

}  // namespace tandem::cuda::tiles
