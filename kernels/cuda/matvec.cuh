// The decode kernel: y = W f(x) for up to four matrices of any types, routed or not, in one launch.
//
// Work:    an item is one slab (four rows of one, for float types). A block takes a run of tiles, and its
//          warps take those tiles' items in turn, so a narrow matrix keeps as many warps busy as a wide one.
// Traffic: each weight is read once per row of the step. Each block reads the input once.
// Order:   a row's sum is taken item by item, whatever the launch's shape, and without atomics.
#pragma once

#include "kernels/cuda/formats.cuh"
#include "kernels/cuda/input.cuh"
#include "kernels/cuda/mailbox.cuh"

namespace tandem::cuda::matvec {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kBlocksPerSm = 3;
constexpr int kRoundItems = 128;  // A block adds up its partial sums after at most this many items.
constexpr int kPlainRows = 4;  // Tile height of the float types, whose matrices are few rows but many bytes.
constexpr int kMaxSlabs = kMaxMatVecCols / kSlabCols;
constexpr int kMaxParts = ProjectOp::kMaxTargets;

// One matrix, or the `copies` chosen experts of one tensor.
struct Part {
  const std::byte* data;
  size_t expert_bytes;  // 0 unless routed.
  int rows, cols, slabs;
  int experts, copies;
  int first_tile;  // Of the rows to compute.
  int span;        // Tiles of one copy; its slabs, if parts lie side by side.
  int first;       // Where it starts, in the same unit.
  const float* bias;
  float* out;
  const float* x;  // If parts lie side by side, each has an input of its own.
  const float* gate;
};

// The blocks from `first_block` on, which share the tiles of some parts of one type.
struct Team {
  int first_block, blocks;
  int first_tile, tiles;
  DType type;
  int tile_rows;
  int row_bytes;  // Of one slab.
  int code_bits;  // 0 for float types.
};

struct Job {
  Part parts[kMaxParts];
  Team teams[kMaxParts];
  int part_count, team_count;

  // Parts are stacked, each making its own rows from one input, or lie side by side and are summed.
  bool side_by_side;
  int first_slab, slabs;  // The window of columns that this launch covers.
  int round_tiles;
  Input input;
  bool accumulate;

  const float* router_logits;  // If set, the choices are made here and stored; else they are read.
  int experts, used;
  ExpertChoice* choices;
  const float* shared_logit;

  int barrier;
  const uint32_t* first_tag;
  Mailbox mailbox;
};

struct alignas(16) Item {
  const std::byte* weights;
  int slab;       // Of the window.
  int row_pitch;  // Bytes; for float types.
};

// Activations are scaled up, and sums down again, to keep products of denormal codes in the normal range.
constexpr int kInputExponent = 100;
constexpr float kSumScale = 0x1p-49F;  // 2^(kInputExponent - 149).

// The input in shared memory: for each slab, its padded columns, then the sum of each 16.
constexpr int kStagedPitch = kSlabPitch + 16;

struct Place {
  const Part* part;
  int copy;
  int offset;  // Tile or slab within the copy.
};

// Exact for the small numbers here, and much shorter than an integer division.
TANDEM_DEVICE int SmallQuotient(int value, int divisor) {
  return static_cast<int>(__fdividef(static_cast<float>(value) + 0.5F, static_cast<float>(divisor)));
}

TANDEM_DEVICE Place Locate(const Job& job, int index) {
  int at = 0;
#pragma unroll
  for (int i = 1; i < kMaxParts; ++i) at = i < job.part_count && index >= job.parts[i].first ? i : at;
  const Part& part = job.parts[at];
  const int copy = part.copies > 1 ? SmallQuotient(index - part.first, part.span) : 0;
  return {&part, copy, index - part.first - copy * part.span + part.first_tile};
}

// Lists the calling warp's items of a round; item i belongs to warp i % kWarps.
TANDEM_DEVICE void ListItems(const Job& job, const Team& team, const ExpertChoice* choices, int first_tile,
                             int count, bool prefetch, Item* items) {
  const int index = LaneId() * kWarps + WarpId();
  if (index < count) {
    const int tile_in_round = SmallQuotient(index, job.slabs);
    const int slab_in_window = index - tile_in_round * job.slabs;
    int tile = first_tile + tile_in_round;
    int slab = job.first_slab + slab_in_window;
    const Place place = Locate(job, job.side_by_side ? slab : tile);
    (job.side_by_side ? slab : tile) = place.offset;

    const Part& part = *place.part;
    const int row_pitch = part.slabs * team.row_bytes;
    const int slab_stride = team.code_bits != 0 ? kSlabRows * team.row_bytes : team.row_bytes;
    const std::byte* weights =
        part.data + static_cast<size_t>(tile * team.tile_rows) * row_pitch + slab * slab_stride;
    // After a failed exchange the choices are garbage, which must not become an address.
    if (part.expert_bytes != 0)
      weights +=
          min(static_cast<uint32_t>(choices[place.copy].expert), part.experts - 1U) * part.expert_bytes;
    items[index] = {weights, slab_in_window, row_pitch};

    constexpr int kPrefetchedItems = 32;
    if (prefetch && index < kPrefetchedItems) {
      for (int run = 0; run < (team.code_bits != 0 ? 1 : kPlainRows); ++run)
        PrefetchToL2(weights + run * row_pitch, slab_stride);
    }
  }
  __syncwarp();
}

// Brings the window's input to shared memory, scaled to undo each code's place in its window of bits.
// Returns the thread's part of the input's sum of squares.
TANDEM_DEVICE float StageInput(const Job& job, const Team& team, int row, float* staged) {
  constexpr int kBatch = 4;
  constexpr int kSlabsPerPass = kThreads * 4 / kSlabCols;
  const int col_in_slab = static_cast<int>(threadIdx.x) * 4 % kSlabCols;
  const auto unshift = [&](int i) {
    const int shift = ((col_in_slab + i) & (WindowCodes(team.code_bits) - 1)) * team.code_bits;
    return team.code_bits != 0 ? __int_as_float((127 + kInputExponent - shift) << 23) : 1.0F;
  };
  const float4 scale = {unshift(0), unshift(1), unshift(2), unshift(3)};

  float squares = 0;
  for (int first = static_cast<int>(threadIdx.x) * 4 / kSlabCols; first < job.slabs;
       first += kBatch * kSlabsPerPass) {
    InputFour fours[kBatch] = {};
    float weights[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slab = first + i * kSlabsPerPass;
      if (slab >= job.slabs) break;
      if (job.side_by_side) {
        const Place place = Locate(job, job.first_slab + slab);
        const Part& part = *place.part;
        const int pair = row * part.copies + place.copy;
        fours[i].Load(job.input, part.x + pair * part.cols, part.gate + pair * part.cols,
                      place.offset * kSlabCols + col_in_slab, part.cols);
        weights[i] = __ldcg(part.expert_bytes != 0 ? &job.choices[pair].weight : job.shared_logit + row);
      } else {
        const int cols = job.parts[0].cols;
        fours[i].Load(job.input, job.input.x + row * cols, job.input.gate + row * cols,
                      (job.first_slab + slab) * kSlabCols + col_in_slab, cols);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slab = first + i * kSlabsPerPass;
      if (slab >= job.slabs) break;
      squares = Dot(fours[i].x, fours[i].x, squares);
      float4 x = fours[i].Apply(job.input, col_in_slab);
      if (job.side_by_side) {
        const bool shared = job.first_slab + slab >= job.parts[1].first;
        x = x * (shared ? Sigmoid(weights[i]) : weights[i]);
      }
      float* out = staged + slab * kStagedPitch;
      *reinterpret_cast<float4*>(out + Padded(col_in_slab)) = x * scale;
      const float sum = WarpSum(x.x + x.y + (x.z + x.w), 4);
      if (col_in_slab % 16 == 0) out[kSlabPitch + col_in_slab / 16] = sum * kSumScale;
    }
  }
  return squares;
}

// The lane whose part of a slab this thread takes. Neighbours take the same columns, since shared memory
// serves a 16-byte read twice as fast when pairs of lanes ask for one address.
TANDEM_DEVICE int SlabLane() { return LaneId() / 8 * 8 + LaneId() % 2 * 4 + LaneId() / 2 % 4; }

// One AND and one multiply-add per weight. Stores the slab's 16 sums, times kSumScale.
template <typename Type>
TANDEM_DEVICE void MultiplySlab(const Packed<Type>& weights, const float* staged, float* sums) {
  using Side = typename Type::Side;
  const int lane = SlabLane();
  const float* x = staged + lane % 4 * kLanePitch;
  const float4 sixteens = *reinterpret_cast<const float4*>(staged + kSlabPitch + lane % 4 * 4);
  const float x_sums[2][4] = {{sixteens.x, sixteens.y, sixteens.z, sixteens.w},
                              {sixteens.x + sixteens.y, sixteens.z + sixteens.w}};
  const Scales scales = Side::Decode(weights.side);
  float totals[2] = {};
  float minima[2] = {};
#pragma unroll
  for (int sub = 0; sub < kLaneCols / Side::kSubCols; ++sub) {
    const float x_sum = x_sums[Side::kSubCols / 32][sub];
    const float start = Type::kZero != 0 ? x_sum * -Type::kZero : 0;
    float dots[2] = {start, start};
#pragma unroll
    for (int col = sub * Side::kSubCols; col < (sub + 1) * Side::kSubCols; col += 4) {
      const float4 four = *reinterpret_cast<const float4*>(x + col);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float4 codes = {weights.Tiny(row, col), weights.Tiny(row, col + 1), weights.Tiny(row, col + 2),
                              weights.Tiny(row, col + 3)};
        dots[row] = Dot(codes, four, dots[row]);
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      totals[row] = fmaf(scales.inner[row][sub], dots[row], totals[row]);
      if constexpr (Side::kHasMin) minima[row] = fmaf(scales.inner_min[row][sub], x_sum, minima[row]);
    }
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    totals[row] *= scales.outer[row];
    if constexpr (Side::kHasMin) totals[row] = fmaf(-scales.outer_min[row], minima[row], totals[row]);
  }
  sums[lane / 4 + lane % 4 / 2 * 8] = SumEach<4, 2>(totals);  // Two lanes store the same value.
}

// The warp's items of a round. The first load is under way while the block finishes staging.
template <typename Type>
TANDEM_DEVICE void MultiplyItems(Tag<Packed<Type>> /*format*/, const Item* items, int count,
                                 const float* staged, float* sums) {
  const auto multiply = [&](const Packed<Type>& weights, int i) {
    MultiplySlab(weights, staged + items[i].slab * kStagedPitch, sums + i * kSlabRows);
  };
  int i = WarpId();
  Packed<Type> even = {};  // Left undefined, every type's registers would stay live from round to round.
  if (i < count) even.Load(items[i].weights, SlabLane());
  __syncthreads();
  if constexpr (Type::kBits <= 4) {  // Registers hold two slabs, so one loads while the other is used.
    for (Packed<Type> odd = {}; i < count; i += 2 * kWarps) {
      const bool has_odd = i + kWarps < count;
      if (has_odd) odd.Load(items[i + kWarps].weights, SlabLane());
      multiply(even, i);
      if (!has_odd) break;
      if (i + 2 * kWarps < count) even.Load(items[i + 2 * kWarps].weights, SlabLane());
      multiply(odd, i + kWarps);
    }
  } else {
    for (; i < count; i += kWarps) {
      multiply(even, i);
      if (i + kWarps < count) even.Load(items[i + kWarps].weights, SlabLane());
    }
  }
}

template <typename Type>
TANDEM_DEVICE void MultiplyItems(Tag<Plain<Type>> /*format*/, const Item* items, int count,
                                 const float* staged, float* sums) {
  const int lane = LaneId();
  typename Type::Four weights[kPlainRows][2] = {};
  const auto load = [&](const Item& item) {
#pragma unroll
    for (int row = 0; row < kPlainRows; ++row) {
      const auto* fours = reinterpret_cast<const typename Type::Four*>(item.weights + row * item.row_pitch);
      weights[row][0] = __ldcs(fours + lane);
      weights[row][1] = __ldcs(fours + kWarp + lane);
    }
  };
  if (WarpId() < count) load(items[WarpId()]);
  __syncthreads();
  for (int i = WarpId(); i < count; i += kWarps) {
    const float* x = staged + items[i].slab * kStagedPitch;
    const float4 low = *reinterpret_cast<const float4*>(x + Padded(4 * lane));
    const float4 high = *reinterpret_cast<const float4*>(x + Padded(4 * (kWarp + lane)));
    float dots[kPlainRows];
#pragma unroll
    for (int row = 0; row < kPlainRows; ++row) {
      dots[row] = Dot(Type::Widen(weights[row][1]), high, Dot(Type::Widen(weights[row][0]), low));
    }
    if (i + kWarps < count) load(items[i + kWarps]);
    sums[i * kSlabRows + lane / (kWarp / kPlainRows)] = SumEach<kWarp>(dots);
  }
}

// One of a round's rows. What is to be added to its sum is fetched before the sum is known.
struct Output {
  float* address = nullptr;  // Null for padding.
  float addend = 0;

  TANDEM_DEVICE Output(const Job& job, int row, int tile, int row_in_tile, int tile_rows, bool present) {
    if (!present) return;
    const Place place = job.side_by_side ? Place{job.parts, 0, tile} : Locate(job, tile);
    const Part& part = *place.part;
    const int index = place.offset * tile_rows + row_in_tile;
    if (index >= part.rows) return;
    address = part.out +
              static_cast<size_t>(job.side_by_side ? row : row * part.copies + place.copy) * part.rows +
              index;
    if (job.accumulate) addend = __ldcg(address);
    if (part.bias != nullptr) addend += part.bias[index];
  }
};

// Blocks along x share the tiles; y is the row of the step.
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) Kernel(const Job job) {
  extern __shared__ float4 dynamic_shared[];
  __shared__ Item items[kRoundItems];
  __shared__ float sums[kRoundItems * kSlabRows];
  __shared__ float squares[kWarps];
  __shared__ ExpertChoice chosen[kWarp];
  float* staged = reinterpret_cast<float*>(dynamic_shared);
  LetNextStart();

  const int block = static_cast<int>(blockIdx.x);
  const int row = static_cast<int>(blockIdx.y);
  int team_index = 0;
#pragma unroll
  for (int i = 1; i < kMaxParts; ++i)
    team_index = i < job.team_count && block >= job.teams[i].first_block ? i : team_index;
  const Team& team = job.teams[team_index];
  const auto share = [&](int member) {
    return team.first_tile + static_cast<int>(static_cast<uint32_t>(member) * team.tiles / team.blocks);
  };
  const int begin = share(block - team.first_block);
  const int end = share(block - team.first_block + 1);
  const bool chooses = job.router_logits != nullptr;
  const ExpertChoice* choices = chooses ? chosen : job.choices + row * job.used;
  const auto list = [&](int tile) {
    ListItems(job, team, choices, tile, min(job.round_tiles, end - tile) * job.slabs, tile == begin, items);
  };

  // The weights are fetched as soon as it is known which they are.
  if (job.used != 0) AwaitPrevious();
  if (chooses) {
    if (WarpId() == 0) {
      chosen[LaneId()] = ChooseExperts(job.router_logits + row * job.experts, job.experts, job.used);
      if (block == 0 && LaneId() < job.used) job.choices[row * job.used + LaneId()] = chosen[LaneId()];
    }
    __syncthreads();
  }
  list(begin);
  if (job.used == 0) AwaitPrevious();
  const uint32_t first_tag = job.barrier != kNoBarrier ? __ldcg(job.first_tag) : 0;
  const float warp_squares = WarpSum(StageInput(job, team, row, staged));
  if (LaneId() == 0) squares[WarpId()] = warp_squares;

  const int tile_in_round =
      static_cast<int>(team.code_bits != 0 ? threadIdx.x / kSlabRows : threadIdx.x / kPlainRows);
  const int row_in_tile = static_cast<int>(threadIdx.x) & (team.tile_rows - 1);
  for (int tile = begin; tile < end; tile += job.round_tiles) {
    const int tiles = min(job.round_tiles, end - tile);
    if (tile != begin) list(tile);
    const Output output(job, row, tile + tile_in_round, row_in_tile, team.tile_rows, tile_in_round < tiles);
    WithFormat(team.type,
               [&](auto format) { MultiplyItems(format, items, tiles * job.slabs, staged, sums); });
    __syncthreads();
    if (output.address == nullptr) continue;

    float sum = 0;
#pragma unroll 4
    for (int slab = 0; slab < job.slabs; ++slab)
      sum += sums[(tile_in_round * job.slabs + slab) * kSlabRows + row_in_tile];
    if (team.code_bits != 0) sum *= 1 / kSumScale;
    if (job.input.kind == Input::kRmsNorm) {
      float total = 0;
#pragma unroll
      for (const float part : squares) total += part;
      sum *= InputFour::RmsScale(total, job.parts[0].cols, job.input.eps);
    }
    sum += output.addend;
    if (job.barrier != kNoBarrier) {
      sum = ExchangeOne(job.mailbox, first_tag, job.barrier,
                        static_cast<int>(output.address - job.parts[0].out), sum);
    }
    *output.address = sum;
  }
}

}  // namespace tandem::cuda::matvec
