// How a product for several rows (matvec_batch.cu) is shared among blocks, and how a block finds its part.
#pragma once

#include "kernels/cuda/slab_product.cuh"

namespace tandem::cuda::matvec {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kStagedSlabs = kMaxBatchRows;

// How a part is shared among the blocks of either kernel.
struct Share {
  int part, team;
  int first_block;  // They go by run of tiles, then by cut, then by pair.
  int first_adder;  // They go by run of rows, then by row of `planes`.
  int first_tile, tiles, runs;
  int cuts, cut_slabs;
  bool finishes;  // A block has whole rows, and so needs no planes and no adders.
  int first_row, end_row, adder_runs;
  int plane_floats;
  float* planes;  // [slab][row of the step, or pair of a stacked part][row of the matrix].
};

struct Plan {
  Share shares[kMaxParts];
  int share_count;
  float* squares;      // [row][slab], for the adders.
  OpTimes* end_times;  // If there are none.
};

template <int Share::*kFirst>
TANDEM_DEVICE const Share& ShareOfBlock(const Plan& plan) {
  int at = 0;
#pragma unroll
  for (int i = 1; i < kMaxParts; ++i)
    at = i < plan.share_count && static_cast<int>(blockIdx.x) >= plan.shares[i].*kFirst ? i : at;
  return plan.shares[at];
}

// The rows that need the block's weights.
struct Readers {
  int count;             // 0 if the block of an earlier pair serves them.
  size_t expert_offset;  // Bytes.
  int rows[kMaxBatchRows];
  int pairs[kMaxBatchRows];    // row * copies + the slot in which it chose the expert.
  int offsets[kMaxBatchRows];  // Of the sums of the first slab, in Share::planes; or of the results.

  // A whole warp calls this, a lane for each row of the step. `experts` are those of all pairs, if the part
  // is routed.
  TANDEM_DEVICE void List(const Job& job, const Part& part, int own_pair, const int* experts) {
    const int row = LaneId();
    const bool routed = part.expert_bytes != 0;
    const int chosen = routed ? experts[own_pair] : 0;
    int slot = !routed && row < job.rows ? 0 : -1;
    if (routed && row < job.rows) {
#pragma unroll 4
      for (int i = 0; i < job.used; ++i) slot = experts[row * job.used + i] == chosen ? i : slot;
    }
    const int pair = row * part.copies + slot;
    const uint32_t lanes = __ballot_sync(kAllLanes, slot >= 0);
    const int index = __popc(lanes & ((1U << row) - 1));
    if (slot < 0) return;
    rows[index] = row;
    pairs[index] = pair;
    const int first_plane = part.first + slot * part.span - job.first_slab;
    offsets[index] = job.side_by_side ? (first_plane * job.rows + row) * job.parts[0].rows : pair * part.rows;
    if (index > 0) return;
    count = pair == own_pair ? __popc(lanes) : 0;
    // A failed exchange leaves anything.
    expert_offset = min(static_cast<uint32_t>(chosen), part.experts - 1U) * part.expert_bytes;
  }
};

// What a block has to do.
struct Task {
  Share share;
  Team team;
  Readers readers;
  const std::byte* weights;  // Of the whole part.
  int first_tile;            // Within the share.
  int first_slab, end_slab;
  int pair;
  int row_pitch, slab_stride;

  TANDEM_DEVICE void Find(const Job& job, const Plan& plan) {
    const Share found = ShareOfBlock<&Share::first_block>(plan);
    const Team its_team = job.teams[found.team];
    const Part& part = job.parts[found.part];
    const int member = static_cast<int>(blockIdx.x) - found.first_block;
    share = found;
    team = its_team;
    first_tile = member % found.runs * kWarps;
    first_slab = member / found.runs % found.cuts * found.cut_slabs;
    end_slab = min(first_slab + found.cut_slabs, part.slabs);
    pair = member / found.runs / found.cuts;
    row_pitch = part.slabs * its_team.row_bytes;
    slab_stride = (its_team.quantized ? kSlabRows : 1) * its_team.row_bytes;
    weights = part.data;
  }

  // The rest are for the calling warp's tile.
  TANDEM_DEVICE bool HasTile() const { return first_tile + Seat().warp < share.tiles; }
  TANDEM_DEVICE int FirstRow() const {
    return (share.first_tile + first_tile + Seat().warp) << team.tile_shift;
  }
  TANDEM_DEVICE const std::byte* Weights(int slab) const {
    return weights + readers.expert_offset + static_cast<size_t>(FirstRow()) * row_pitch + slab * slab_stride;
  }

  TANDEM_DEVICE void Prefetch(int slabs) const {
    if (HasTile() && LaneId() < (team.quantized ? 1 : kPlainRows))
      PrefetchToL2(Weights(first_slab) + LaneId() * row_pitch,
                   min(slabs, end_slab - first_slab) * slab_stride);
  }

  // Calls visit(reader, row of the tile, row of the matrix), each in one lane.
  template <typename Visit>
  TANDEM_DEVICE void ForEachResult(Visit visit) const {
    const int lane = Seat().lane;
    const int row = lane & ((1 << team.tile_shift) - 1);
    const int matrix_row = FirstRow() + row;
    if (matrix_row >= share.end_row) return;
#pragma unroll 1
    for (int reader = lane >> team.tile_shift; reader < readers.count; reader += kWarp >> team.tile_shift)
      visit(reader, row, matrix_row);
  }
};

}  // namespace tandem::cuda::matvec
