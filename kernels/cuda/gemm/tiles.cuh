// Products of several rows, straight from the packed weights: dense ones, and each expert with the batches of
// tokens that chose it.
//
// Work:    a block takes a batch and a run of tiles. Where tiles are too few to fill the die, several warps
//          share one and take its slabs in turn; or, if its inputs are many, several blocks split its
//          columns.
// Traffic: weights are unpacked in registers, once per batch, and never written out.
// Order:   a token's sums do not depend on the other tokens, or on its place among them.
#pragma once

#include "kernels/cuda/device/stopwatch.cuh"
#include "kernels/cuda/formats/table.cuh"
#include "kernels/cuda/gemm/tile_units.cuh"

namespace tandem::cuda::tiles {

// A matrix, and how the blocks from `first_block` on share it.
struct Part {
  TileProduct::Factor factor;
  size_t expert_bytes;
  int slab_bytes;  // 0 for the float types, whose slabs do not lie in one piece.
  int first_block;
  int runs, batches;
  int splits, split_slabs;  // Each split of the columns has results of its own, after those before.
  int tokens;               // The most in a batch.
  int way_shift;            // The logarithm of the number of warps that share a tile: its ways.
  int passes;  // A warp takes so many times Unit::kTiles. Above 1 only with one way, and all inputs staged.
};

struct Job {
  Part parts[TileProduct::kMaxFactors];
  int part_count;
  int rows;
  bool accumulate;
  int entries;       // Slabs of inputs that a stage holds.
  int rounds_ahead;  // Of the prefetches.
  ExpertOrder order;
  OpTimes* times;
};

// What a block keeps in shared memory for its batch. The hot loops have no registers for it.
template <int kTokens>
struct Batch {
  float* outs[kTokens];
  uint32_t inputs[kTokens];  // In chunks.
  float divisors[kTokens];
  const uint4* input;
  const std::byte* weights;
  const float* bias;
  int end_row;
  int pitch;  // Slabs, from tile to tile.
  bool accumulate;
};

// A warp's share. In a round, each way takes a slab; a stage holds the inputs of `span` rounds.
struct Work {
  int tile, end_tile;
  int way_shift;
  int slabs, tokens, span;
  int ahead;  // Slabs, of the prefetches.

  TANDEM_DEVICE int Way() const { return Uniform(WarpId()) & ((1 << way_shift) - 1); }
};

// Steps along a warp's tiles. The last tile stands in for one past it.
template <typename Format, int kTiles>
struct TileReader {
  static constexpr int kBytes = sizeof(Slab<typename Format::Source>);
  Format slabs[kTiles];
  const std::byte* next;
  int tile_bytes;
  int lane;

  TANDEM_DEVICE TileReader(const std::byte* weights, int pitch, const Work& work, int slab, int lane,
                           const uint32_t* table)
      : next(weights + static_cast<size_t>(work.tile * pitch + slab) * kBytes),
        tile_bytes(work.tile + 1 < work.end_tile ? pitch * kBytes : 0),
        lane(lane) {
    for (Format& held : slabs) held.table = table;
  }
  TANDEM_DEVICE void Skip(int count) { next += count * kBytes; }
  // Without a slab of its own it reads another, since a condition would keep the old one's registers in use.
  TANDEM_DEVICE void Load(const std::byte* stand_in) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      slabs[i].Load((stand_in != nullptr ? stand_in : next) + i * tile_bytes, lane);
  }
  TANDEM_DEVICE void Prefetch(int ahead) const {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) WarpPrefetchToL2(next + ahead * kBytes + i * tile_bytes, kBytes);
  }
};

template <typename Type, int kTiles>
struct TileReader<Plain<Type>, kTiles> {
  Plain<Type> slabs[kTiles];

  TANDEM_DEVICE TileReader(const std::byte* weights, int pitch, const Work& work, int slab, int lane,
                           const uint32_t* /*table*/) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      slabs[i].Load(weights, min(work.tile + i, work.end_tile - 1), slab, pitch, lane);
  }
  TANDEM_DEVICE void Skip(int count) {
    for (Plain<Type>& slab : slabs) slab.upper += count * (kSlabCols / 4);
  }
  TANDEM_DEVICE void Load(const std::byte* /*stand_in*/) {}
  TANDEM_DEVICE void Prefetch(int /*ahead*/) const {}
};

// Leaves the sum over the ways in the first.
template <int kResults>
TANDEM_DEVICE void JoinWays(const Work& work, float* shared, float (&results)[kResults]) {
  if (work.way_shift == 0) return;
  float* own = shared + WarpId() * kResults * kWarp + LaneId();
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kResults; ++i) own[i * kWarp] = results[i];
  __syncthreads();
  const int ways = work.Way() == 0 ? 1 << work.way_shift : 0;
#pragma unroll 1
  for (int way = 1; way < ways; ++way) {
#pragma unroll
    for (int i = 0; i < kResults; ++i) results[i] += own[(way * kResults + i) * kWarp];
  }
}

template <typename Unit>
TANDEM_DEVICE void StoreResults(const Work& work, const Batch<Unit::kTokens>& batch,
                                const float (&results)[Unit::kResults]) {
  constexpr int kRows = Unit::kLaneRows;
  const int row = work.tile * kSlabRows + Unit::FirstRow();
  const int present = batch.end_row - row;  // The lane's rows are 8 apart.
  float biases[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i)
    biases[i] = batch.bias != nullptr && 8 * i < present ? batch.bias[row + 8 * i] : 0;
  const bool accumulate = batch.accumulate;
  // Two tokens at a time, so that the loads of what they are added to are under way together.
#pragma unroll
  for (int first = 0; first < Unit::kResults / kRows; first += 2) {
    if (Unit::TokenOf(first) >= work.tokens) break;
    const int ends[2] = {present, Unit::TokenOf(first + 1) < work.tokens ? present : 0};
    float* const outs[2] = {batch.outs[Unit::TokenOf(first)] + row,
                            batch.outs[Unit::TokenOf(first + 1)] + row};
    float values[2 * kRows];
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const float factor =
          Unit::kHalves ? batch.divisors[Unit::TokenOf(first + i / kRows)] * (1 / kHalfWeightFactor) : 1;
      values[i] = fmaf(results[first * kRows + i], factor, biases[i % kRows]);
    }
    if (accumulate) {
#pragma unroll
      for (int i = 0; i < 2 * kRows; ++i)
        values[i] += i % kRows * 8 < ends[i / kRows] ? __ldcg(outs[i / kRows] + i % kRows * 8) : 0;
    }
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      if (i % kRows * 8 < ends[i / kRows]) __stcg(outs[i / kRows] + i % kRows * 8, values[i]);
    }
  }
}

// The warps of a way stage the slabs that they multiply: those of a span, from `slab` on.
template <typename Unit>
TANDEM_DEVICE void StageSpan(const Work& work, const Batch<Unit::kTokens>& batch, int slab, uint4* to) {
  const int end = min(work.slabs, slab + (work.span << work.way_shift));
#pragma unroll 1
  for (int token = WarpId() >> work.way_shift; token < work.tokens; token += WarpCount() >> work.way_shift) {
    const uint4* from = batch.input + batch.inputs[token];
    uint4* at = to + token * Unit::kPitch;
#pragma unroll 1
    for (int own = slab; own < end; own += 1 << work.way_shift, at += work.tokens * Unit::kPitch)
      Unit::Stage(at, from + own * Unit::kChunks, token);
  }
}

// One pass. Unless it `stages`, the inputs are in place.
template <typename Format, typename Unit>
TANDEM_DEVICE void MultiplyPass(const Work& work, const Batch<Unit::kTokens>& batch, const uint32_t* table,
                                uint4* staged, bool stages, Unit& unit) {
  const int ways = 1 << work.way_shift;
  const int way = work.Way();
  const int round_chunks = work.tokens * Unit::kPitch;
  const int stage_chunks = work.span * round_chunks;
  uint4* const own = staged + way * Unit::kStages * stage_chunks;
  if (Unit::kStages > 1 && stages) StageSpan<Unit>(work, batch, way, own);
  const int own_slabs = work.tile < work.end_tile ? work.slabs : 0;
  TileReader<Format, Unit::kTiles> reader(batch.weights, batch.pitch, work, way, Unit::Lane(), table);
#pragma unroll 1
  for (int slab = way, at = 0; slab - way < work.slabs; slab += ways, reader.Skip(ways)) {
    reader.Load(slab < own_slabs ? nullptr : batch.weights);
    if (Unit::kHalves && slab + work.ahead < own_slabs) reader.Prefetch(work.ahead);
    if (stages && (at == 0 || at == stage_chunks)) {
      if constexpr (Unit::kStages > 1) {
        AwaitCopies();
        StageSpan<Unit>(work, batch, slab + (work.span << work.way_shift), own + stage_chunks - at);
      } else {
        __syncthreads();
        StageSpan<Unit>(work, batch, slab, own);
        __syncthreads();
      }
    }
    if (slab < own_slabs) unit.Multiply(reader.slabs, own + at, work.tokens);
    at = at + round_chunks < Unit::kStages * stage_chunks ? at + round_chunks : 0;
  }
}

struct AnyFormat {};  // The kernel looks at each part's type.

// As many as leave each thread the registers for its slabs and its sums: usually on tensor cores, and for a
// type.
template <typename Unit>
constexpr int HalfBlocksPerSm() {
  return Unit::kTokens <= 16 ? 3 : 2;
}

template <typename Format, typename Unit>
constexpr int BlocksPerSm() {
  if constexpr (!Unit::kHalves) {
    return 3 * (HalfSmBlocks() - 1);
  } else if constexpr (std::is_same_v<Format, AnyFormat>) {
    return HalfBlocksPerSm<Unit>();
  } else if constexpr (Format::kQuantized) {
    return Format::Source::kWords * Unit::kTiles <= 32 ? 2 : 1;
  } else {
    return 2;
  }
}

template <typename Format, typename Visit>
TANDEM_DEVICE void WithKnownFormat(DType type, Visit visit) {
  if constexpr (std::is_same_v<Format, AnyFormat>) {
    WithFormat(type, [&](auto tag) {
      if constexpr (!std::is_same_v<typename decltype(tag)::Type, Plain<F32>>) visit(tag);
    });
  } else {
    visit(Tag<Format>());
  }
}

template <typename Format, typename Unit>
TANDEM_DEVICE void RunBlock(const Job& job) {
  extern __shared__ __align__(128) uint4 staged[];  // Less aligned, a copy fetches all twice.
  __shared__ Batch<Unit::kTokens> batch;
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
  const int minor = routed ? part.runs : part.batches;
  const int major = SmallQuotient(member, minor);
  const int split = routed ? 0 : SmallQuotient(major, part.runs);
  const int run = routed ? member - major * minor : major - split * part.runs;
  const int pitch = SlabCount(matrix);
  const int first_slab = split * part.split_slabs;
  const int index = routed ? major : member - major * minor;
  const int end_row = min(matrix.rows, matrix.end_row);
  const int first_tile =
      matrix.first_row / kSlabRows +
      ((run * WarpCount() + Uniform(WarpId())) >> part.way_shift) * Unit::kTiles * part.passes;
  const int end_tile = min(CeilDiv(end_row, kSlabRows), first_tile + Unit::kTiles * part.passes);
  if (part.slab_bytes > 0) WithKnownFormat<Format>(matrix.type, [&](auto tag) { CopyTable(tag, table); });

  ExpertBatch own = {0, index * part.tokens, min(part.tokens, job.rows - index * part.tokens)};
  if (routed) {
    AwaitPrevious();
    const int4 loaded = __ldcg(reinterpret_cast<const int4*>(job.order.batches + index));
    own = {loaded.x, loaded.y, loaded.z};
    if (own.pairs == 0) return;
  }
  const int token = static_cast<int>(threadIdx.x);
  const int output =
      routed && token < own.pairs ? __ldcg(job.order.pairs + own.first + token) : own.first + token;
  const int tokens = Uniform(own.pairs);
  Work work = {first_tile,
               end_tile,
               part.way_shift,
               min(part.split_slabs, pitch - first_slab),
               tokens,
               Uniform(SmallQuotient(job.entries >> part.way_shift, tokens)),
               job.rounds_ahead << part.way_shift};
  const std::byte* weights = matrix.data + own.expert * part.expert_bytes + first_slab * part.slab_bytes;
  // A tile's slabs follow each other, so its first way asks for what the loop does not.
  const auto prefetch = [&](const std::byte* weights, int tile) {
    const bool asks = Unit::kHalves && part.slab_bytes > 0 && work.Way() == 0;
#pragma unroll
    for (int i = tile; i < tile + Unit::kTiles; ++i) {
      if (asks && i < end_tile)
        WarpPrefetchToL2(weights + static_cast<size_t>(i * pitch) * part.slab_bytes,
                         min(work.ahead, work.slabs) * part.slab_bytes);
    }
  };
  prefetch(weights, first_tile);
  const int input = routed ? SmallQuotient(output, factor.pairs_per_input) : output;
  if (token < tokens) {
    batch.outs[token] = factor.out + static_cast<size_t>(split * job.rows + output) * matrix.rows;
    batch.inputs[token] = (input * pitch + first_slab) * Unit::kChunks;
  }
  if (token == 0) {
    batch.input = static_cast<const uint4*>(factor.input.values);
    batch.weights = weights;
    batch.bias = factor.bias != nullptr ? factor.bias + own.expert * matrix.rows : nullptr;
    batch.end_row = end_row;
    batch.pitch = pitch;
    batch.accumulate = job.accumulate;
  }
  __syncthreads();
  if (!routed) AwaitPrevious();
  if (Unit::kHalves && token < tokens) StartCopy(&batch.divisors[token], factor.input.divisors + input);

  bool stages = true;
#pragma unroll 1
  do {
    prefetch(batch.weights, work.tile + Unit::kTiles);
    Unit unit;
    WithKnownFormat<Format>(matrix.type, [&](auto tag) {
      MultiplyPass<typename decltype(tag)::Type>(work, batch, table, staged, stages, unit);
    });
    float results[Unit::kResults];
    unit.Finish(results);
    JoinWays(work, reinterpret_cast<float*>(staged), results);
    if (work.Way() == 0 && work.tile < work.end_tile) StoreResults<Unit>(work, batch, results);
    stages = false;
    work.tile += Unit::kTiles;
  } while (work.tile < work.end_tile);
  NoteEnd(job.times);
}

template <typename Format, typename Unit>
__global__ void __launch_bounds__(Unit::kMaxWarps* kWarp, BlocksPerSm<Format, Unit>())
    Multiply(const Job job) {
  if constexpr (kHasTensorCores || !Unit::kHalves) RunBlock<Format, Unit>(job);
}

}  // namespace tandem::cuda::tiles
