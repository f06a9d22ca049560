// The steps of the decode kernel (matvec.cuh) around its hot loops.
//
// Up to sixteen warps share four schedulers, so an instruction that all of them run costs as much as one in
// a hot loop. Hence a few warps work out addresses, and leave lists in shared memory for the rest.
#pragma once

#include "kernels/cuda/input.cuh"
#include "kernels/cuda/slab_product.cuh"

namespace tandem::cuda::matvec {

constexpr int kMaxTableWords = 512;

struct Place {
  const Part* part;
  int copy;
  int offset;  // Tile or slab within the copy.
};

// Exact for the small numbers here, and much shorter than an integer division.
TANDEM_DEVICE int SmallQuotient(int value, int divisor) {
  return static_cast<int>((static_cast<float>(value) + 0.5F) * Reciprocal(static_cast<float>(divisor)));
}

TANDEM_DEVICE Place Locate(const Job& job, int index) {
  int at = 0;
#pragma unroll
  for (int i = 1; i < kMaxParts; ++i) at = i < job.part_count && index >= job.parts[i].first ? i : at;
  const Part& part = job.parts[at];
  const int copy = part.copies > 1 ? SmallQuotient(index - part.first, part.span) : 0;
  return {&part, copy, index - part.first - copy * part.span + part.first_tile};
}

// The block's team, narrowed to the block's own tiles.
TANDEM_DEVICE Team TeamOfBlock(const Job& job) {
  const int block = static_cast<int>(blockIdx.x);
  int at = 0;
#pragma unroll
  for (int i = 1; i < kMaxParts; ++i) at = i < job.team_count && block >= job.teams[i].first_block ? i : at;
  Team team = job.teams[at];
  const int member = block - team.first_block;
  team.first_tile += member * team.tiles_each + min(member, team.spare_tiles);
  team.tiles = team.tiles_each + (member < team.spare_tiles ? 1 : 0);
  return team;
}

// The tiles and slabs that are multiplied between two barriers. Each thread adds up one row, so the tiles
// are taken a run at a time; a run goes through the windows of the input, and a window through rounds.
// Tiles count from the block's first, and slabs from the launch's.
struct alignas(16) Round {
  int run, tile, tiles, slabs;
  int first_slab;
  bool ends_window, ends_run, is_last;

  static TANDEM_DEVICE Round At(const Job& job, const Team& team, int run, int first_slab, int tile) {
    const int run_end = min(team.tiles, run + static_cast<int>(blockDim.x >> team.tile_shift));
    const int tiles = min(job.round_tiles, run_end - tile);
    const int slabs = min(job.window_slabs, job.slabs - first_slab);
    const bool ends_window = tile + tiles == run_end;
    const bool ends_run = ends_window && first_slab + slabs == job.slabs;
    return {run, tile, tiles, slabs, first_slab, ends_window, ends_run, ends_run && run_end == team.tiles};
  }

  TANDEM_DEVICE Round Next(const Job& job, const Team& team) const {
    const int next_run = ends_run ? tile + tiles : run;
    const int next_slab = ends_run ? 0 : first_slab + (ends_window ? slabs : 0);
    return At(job, team, next_run, next_slab, ends_window ? next_run : tile + tiles);
  }

  TANDEM_DEVICE int items() const { return tiles * slabs; }
};

// One slab of one input, before its element-wise step.
struct alignas(16) Source {
  const float* x;
  const float* factor;
  const float* weight;  // If parts lie side by side: its expert's, or the logit of the shared one.
  int cols;             // From here to the end of the row.
  bool shared;
};

template <int kInputs>
struct Shared {
  Item items[kMaxSums / kInputs];
  Source sources[kMaxStaged];
  Round round;
  Team team;
  uint32_t first_tag;
  int32_t chosen[kWarp];
  float squares[kMaxStaged];
  float sums[kMaxSums * kSlabRows];
  uint32_t table[kMaxTableWords];
};

// A thread's view of its block, for one step. All of a block's threads call each step.
template <int kInputs>
struct Block {
  const Job& job;
  Shared<kInputs>& shared;
  float* staged;
  const Team& team = shared.team;
  const Seat seat = {};

  static TANDEM_DEVICE int FirstRow() { return static_cast<int>(blockIdx.y) * kInputs; }

  TANDEM_DEVICE void CopyTable() const {
    if (!team.has_table) return;
    WithFormat(team.type, [&](auto tag) {
      using Format = typename decltype(tag)::Type;
      if constexpr (Format::kQuantized) {
        static_assert(Format::kTableWords <= kMaxTableWords);
#pragma unroll 1
        for (int i = seat.thread; i < Format::kTableWords; i += static_cast<int>(blockDim.x))
          shared.table[i] = Format::Table()[i];
      }
    });
  }

  // Warp 0 always does, so that one warp makes the choices.
  TANDEM_DEVICE bool Lists(const Round& round) const { return seat.warp * kWarp < max(round.items(), 1); }

  // Where the warp Lists. Lane i holds the i-th chosen `expert`.
  TANDEM_DEVICE void ListItems(const Round& round, int expert) const {
    const int tile_in_round = SmallQuotient(seat.thread, round.slabs);
    const int slab_in_window = seat.thread - tile_in_round * round.slabs;
    int tile = team.first_tile + round.tile + tile_in_round;
    int slab = job.first_slab + round.first_slab + slab_in_window;
    const Place place = Locate(job, job.side_by_side ? slab : tile);
    (job.side_by_side ? slab : tile) = place.offset;

    const Part& part = *place.part;
    const int row_pitch = part.slabs * team.row_bytes;
    const int slab_stride = team.quantized ? kSlabRows * team.row_bytes : team.row_bytes;
    // A guess, or what a failed exchange has left, must not become an address.
    const uint32_t copy = min(__shfl_sync(kAllLanes, expert, place.copy), part.experts - 1U);
    if (seat.thread >= round.items()) return;
    const std::byte* weights = part.data + copy * part.expert_bytes +
                               static_cast<size_t>(tile << team.tile_shift) * row_pitch + slab * slab_stride;
    constexpr int kStagedBytes = kInputs * kSlabPitch * sizeof(float);
    shared.items[seat.thread] = {weights, slab_in_window * kStagedBytes, row_pitch};

    // A tile's slabs follow each other in memory, as far as its part reaches.
    if (seat.thread >= job.prefetched_items || (slab != 0 && slab_in_window != 0)) return;
    const int slabs = min(part.slabs - slab, round.slabs - slab_in_window);
#pragma unroll 1
    for (int row = 0; row < (team.quantized ? 1 : kPlainRows); ++row)
      PrefetchToL2(weights + row * row_pitch, slabs * slab_stride);
  }

  TANDEM_DEVICE void ListSources(const Round& round) const {
    const int index = static_cast<int>(blockDim.x) - 1 - seat.thread;
    if (index >= round.slabs * kInputs) return;
    const int slab = job.first_slab + round.first_slab + index / kInputs;
    const int row = min(FirstRow() + index % kInputs, job.rows - 1);
    if (kInputs == 1 && job.side_by_side) {
      const Place place = Locate(job, slab);
      const Part& part = *place.part;
      const int pair = row * part.copies + place.copy;
      const int at = pair * part.cols + place.offset * kSlabCols;
      const bool is_shared = slab >= job.parts[1].first;
      shared.sources[index] = {part.x + at, part.gate + at,
                               is_shared ? job.shared_logit + row : &job.choices[pair].weight,
                               part.cols - place.offset * kSlabCols, is_shared};
      return;
    }
    const int col = slab * kSlabCols;
    const int at = row * job.parts[0].cols + col;
    const float* factor = job.input.kind == Input::kRmsNorm ? job.input.weight + col : job.input.gate + at;
    shared.sources[index] = Source{job.input.x + at, factor, nullptr, job.parts[0].cols - col, false};
  }

  // Brings the listed sources to shared memory, scaled to undo each code's place in its window of bits.
  TANDEM_DEVICE void Stage(const Round& round) const {
    const int first =
        WarpCount() - 1 - seat.warp;  // The last warps stage most, since the first multiply most.
    const int count = round.slabs * kInputs;
    if (first >= count) return;
    if (!job.aligned) return StageAs<false>(job.input.kind, first, count);
    if (job.input.kind == Input::kRmsNorm) return StageAs<true>(Input::kRmsNorm, first, count);
    if (job.input.kind == Input::kSwiGlu) return StageAs<true>(Input::kSwiGlu, first, count);
    if (job.input.kind == Input::kGatedHeadNorm) return StageAs<true>(Input::kGatedHeadNorm, first, count);
    StageAs<true>(Input::kPlain, first, count);
  }

  // A warp takes a slab, and a lane four columns of each half.
  template <bool kAligned>
  TANDEM_DEVICE void StageAs(Input::Kind kind, int index, int count) const {
    const int col = seat.lane * 4;
    const auto load = [&](const float* row, int half, int cols) {
      const int at = col + half * kSlabCols / 2;
      return kAligned ? LoadAligned(row, at, cols) : LoadSingly(row, at, cols);
    };
#pragma unroll 1
    do {
      const Source source = shared.sources[index];
      float4 x[2];
      float4 factors[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        x[half] = load(source.x, half, source.cols);
        factors[half] = kind != Input::kPlain ? load(source.factor, half, source.cols) : float4{};
      }
      const float4 head_weight = HeadWeight(kind, job.input, col);
      const bool weighted = kInputs == 1 && kind == Input::kSwiGlu && job.side_by_side;
      float weight = weighted ? __ldcg(source.weight) : 1;
      const float4 scale = team.unshift[seat.lane % 2];
      if (weighted && source.shared) weight = Sigmoid(weight);

      float* out = staged + index * kSlabPitch;
      float sums[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float4 value = ApplyInput(kind, job.input, x[half], factors[half], head_weight);
        if (kind == Input::kSwiGlu) value = value * weight;
        *reinterpret_cast<float4*>(out + Padded(col) + half * kSlabPitch / 2) = value * scale;
        sums[half] = value.x + value.y + (value.z + value.w);
      }
      const int group = (seat.lane & 2) + (seat.lane >> 4);
      out[group * kLanePitch + kLaneCols + (seat.lane >> 2 & 3)] = SumEach<4>(sums) * team.sum_factor;
      if (kind == Input::kRmsNorm) shared.squares[index] = WarpSum(Dot(x[0], x[0]) + Dot(x[1], x[1]));
      index += WarpCount();
    } while (index < count);
  }

  // These two return the lane's expert.
  TANDEM_DEVICE int Choose() const {
    const ExpertChoice choice =
        ChooseExperts(job.router_logits + FirstRow() * job.experts, job.experts, job.used);
    if (blockIdx.x == 0 && seat.thread < job.used) job.choices[FirstRow() * job.used + seat.thread] = choice;
    return choice.expert;
  }

  TANDEM_DEVICE int ReadChoice() const {
    return seat.lane < job.used ? __ldcg(&job.choices[FirstRow() * job.used + seat.lane].expert) : 0;
  }
};

}  // namespace tandem::cuda::matvec
