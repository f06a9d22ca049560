// The steps of the decode kernel (matvec.cuh) around its hot loops.
//
// Up to twenty warps share four schedulers, so an instruction that all of them run costs as much as one in
// a hot loop. Hence a few warps work out addresses, and leave lists in shared memory for the rest.
#pragma once

#include "kernels/cuda/matvec/choose.cuh"
#include "kernels/cuda/matvec/matvec_items.cuh"
#include "kernels/cuda/matvec/staging.cuh"

namespace tandem::cuda::matvec {

struct Place {
  const Part* part;
  int copy;
  int offset;  // Tile or slab within the copy.
};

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

constexpr int kMaxRunTiles = kWarp;

TANDEM_DEVICE int RunEnd(const Team& team, int run) {
  return min(team.tiles, run + min(kMaxRunTiles, static_cast<int>(blockDim.x >> team.tile_shift)));
}

// The tiles and slabs that are multiplied between two barriers. Each thread adds up one row, so the tiles
// are taken a run at a time; a run goes through the windows of the input, and a window through rounds.
// Tiles count from the block's first, and slabs from the launch's.
struct alignas(16) Round {
  int run, tile, tiles, slabs;
  int first_slab;
  int done_warps;  // So many of the first have nothing left to do after it.
  bool ends_window, ends_run, is_last;

  static TANDEM_DEVICE Round At(const Job& job, const Team& team, int run, int first_slab, int tile) {
    const int run_end = RunEnd(team, run);
    const int tiles = min(job.round_tiles, run_end - tile);
    const int slabs = min(job.window_slabs, job.slabs - first_slab);
    const bool ends_window = tile + tiles == run_end;
    const bool ends_run = ends_window && first_slab + slabs == job.slabs;
    const bool is_last = ends_run && run_end == team.tiles;
    const int done_warps =
        is_last ? (static_cast<int>(blockDim.x) - ((run_end - run) << team.tile_shift)) / kWarp : 0;
    return {run, tile, tiles, slabs, first_slab, done_warps, ends_window, ends_run, is_last};
  }

  TANDEM_DEVICE Round Next(const Job& job, const Team& team) const {
    const int next_run = ends_run ? tile + tiles : run;
    const int next_slab = ends_run ? 0 : first_slab + (ends_window ? slabs : 0);
    return At(job, team, next_run, next_slab, ends_window ? next_run : tile + tiles);
  }

  TANDEM_DEVICE int items() const { return tiles * slabs; }
};

// Where a tile of a run goes.
struct alignas(16) Target {
  float* out;
  int first_row;
  uint8_t rows;  // 0 past the run's end.
  bool is_hint;
};

struct Shared {
  Target targets[kMaxRunTiles];
  Item items[kRoundSlabs];
  Source sources[kMaxStaged];
  float sums[kRoundSlabs * kSlabRows];
  float squares[kMaxStaged];
  float earlier_squares[kMaxMatVecGroup];  // Of the run's windows before this one.
  Round round;
  Team team;
  uint32_t first_tag;
  int32_t chosen[kWarp];
  uint32_t table[kMaxTableWords];
};
static_assert(sizeof(Shared) + kMaxStaged * kStagedBytes <= 48 << 10);

// A thread's item, short of its expert.
struct Draft {
  Item item;
  size_t expert_bytes;
  int copy, last_expert;
  int prefetch_bytes;
};

// A thread's view of its block, for one step. All of a block's threads call each step.
struct Block {
  const Job& job;
  Shared& shared;
  float* staged;  // [slab][row of the group].
  int group;
  const Team& team = shared.team;
  const Seat seat = {};

  TANDEM_DEVICE int FirstRow() const { return static_cast<int>(blockIdx.y) * group; }
  TANDEM_DEVICE ExpertChoice* Choices() const { return job.choices + FirstRow() * job.used; }

  // Warp 0 always does, so that one warp makes the choices.
  TANDEM_DEVICE bool Lists(const Round& round) const {
    return Uniform(seat.warp * kWarp < max(round.items(), 1) ? 1 : 0) != 0;
  }

  // These two are for a warp that Lists.
  TANDEM_DEVICE Draft DraftItem(const Round& round) const {
    const int tile_in_round = SmallQuotient(seat.thread, round.slabs);
    const int slab_in_window = seat.thread - tile_in_round * round.slabs;
    int tile = team.first_tile + round.tile + tile_in_round;
    int slab = job.first_slab + round.first_slab + slab_in_window;
    const Place place = Locate(job, job.side_by_side ? slab : tile);
    (job.side_by_side ? slab : tile) = place.offset;

    const Part& part = *place.part;
    const int row_pitch = part.slabs * team.row_bytes;
    const int slab_stride = team.quantized ? kSlabRows * team.row_bytes : team.row_bytes;
    const std::byte* weights =
        part.data + static_cast<size_t>(tile << team.tile_shift) * row_pitch + slab * slab_stride;
    // A tile's slabs follow each other in memory, as far as its part reaches.
    const bool prefetches =
        job.overlaps && seat.thread < kRoundSlabs / 2 && (slab == 0 || slab_in_window == 0);
    const int slabs = prefetches ? min(part.slabs - slab, round.slabs - slab_in_window) : 0;
    return {{weights, slab_in_window * group * kStagedBytes, row_pitch},
            part.expert_bytes,
            place.copy,
            part.experts - 1,
            slabs * slab_stride};
  }

  // Lane i holds the i-th chosen `expert`.
  TANDEM_DEVICE void ListItem(const Round& round, Draft draft, int expert) const {
    // A guess, or what a failed exchange has left, must not become an address.
    const uint32_t chosen = __shfl_sync(kAllLanes, expert, draft.copy);
    draft.item.weights += min(chosen, static_cast<uint32_t>(draft.last_expert)) * draft.expert_bytes;
    if (seat.thread >= round.items()) return;
    shared.items[seat.thread] = draft.item;
    if (draft.prefetch_bytes == 0) return;
#pragma unroll 1
    for (int row = 0; row < (team.quantized ? 1 : kPlainRows); ++row)
      PrefetchToL2(draft.item.weights + row * draft.item.row_pitch, draft.prefetch_bytes);
  }

  TANDEM_DEVICE void ListSources(const Round& round) const {
    const int index = static_cast<int>(blockDim.x) - 1 - seat.thread;
    if (index >= round.slabs * group) return;
    const int slab = job.first_slab + round.first_slab + index / group;
    const int row = min(FirstRow() + index % group, job.rows - 1);
    if (job.side_by_side) {
      const Place place = Locate(job, slab);
      shared.sources[index] = Source::OfPair(job, *place.part, slab >= job.parts[1].first,
                                             row * place.part->copies + place.copy, place.offset);
    } else {
      shared.sources[index] = Source::OfRow(job, row, slab);
    }
  }

  TANDEM_DEVICE void ListTargets(int run) const {
    if (seat.warp != WarpCount() - 2) return;
    const int tile = team.first_tile + run + seat.lane;
#if CUDART_VERSION >= 12000
    const Place place = job.side_by_side ? Place{job.parts, 0, tile} : Locate(job, tile);
#else
    // Given a choice between pointers into the job, nvcc 11.2 has each thread copy it all to local memory.
    Place place = Locate(job, job.side_by_side ? -1 : tile);
    if (job.side_by_side) place = {place.part, 0, tile};
#endif
    const Part& part = *place.part;
    const int row = place.offset << team.tile_shift;
    const int rows = run + seat.lane < RunEnd(team, run) ? min(part.rows - row, 1 << team.tile_shift) : 0;
    const int result = FirstRow() * (job.side_by_side ? 1 : part.copies) + place.copy;
    shared.targets[seat.lane] = {part.out + result * part.rows + row, row, static_cast<uint8_t>(rows),
                                 job.hints != nullptr && job.used == 0 && part.first == 0};
  }

  // A warp takes a listed source. The last warps stage most, since the first multiply most. Those that stage,
  // and the last in any case, wait for the previous kernel and call `meanwhile`, with their loads under way.
  template <bool kHalves, typename Meanwhile>
  TANDEM_DEVICE void Stage(const Round& round, bool all_wait, Meanwhile meanwhile) const {
    int index = Uniform(WarpCount() - 1 - seat.warp);
    const int count = Uniform(round.slabs * group);
    if (index >= count) {
      if (!all_wait && index > 0) return;
      AwaitPrevious();
      return meanwhile();
    }
    WithInput(job, [&](auto aligned, Input::Kind kind) {
#pragma unroll 1
      do {
        const Source source = shared.sources[index];
        const auto once = [&] {
          if (index < WarpCount()) meanwhile();
        };
        const float squares = StageSlab<aligned.value, kHalves>(kind, job, team, source, seat.lane,
                                                                staged + index * kSlabPitch, once);
        if (kind == Input::kRmsNorm) shared.squares[index] = squares;
        index += WarpCount();
      } while (index < count);
    });
  }

  // The lane's expert.
  TANDEM_DEVICE int GuessChoice() const {
    return seat.lane < job.used ? __ldcg(&Choices()[seat.lane].expert) : 0;
  }

  // The same, after AwaitPrevious. The multiprocessor's cache asks for the line once, for all warps.
  TANDEM_DEVICE int ReadChoice() const {
    return seat.lane < job.used ? __ldca(&Choices()[seat.lane].expert) : 0;
  }
};

}  // namespace tandem::cuda::matvec
