// The last step of the matvec (matvec.cuh): a thread adds up a row of the result, and writes it.
#pragma once

#include "kernels/cuda/exchange/mailbox.cuh"
#include "kernels/cuda/matvec/hints.cuh"
#include "kernels/cuda/matvec/matvec_block.cuh"

namespace tandem::cuda::matvec {

// As __syncthreads, but warps may reach it in different places.
TANDEM_DEVICE void AwaitSums() { asm volatile("bar.sync 0;" ::: "memory"); }

// It lives through the hot loops, which have few registers to spare. The rows go to the last threads,
// whose warps multiply least.
template <int kGroup>
class Output {
 public:
  using Floats = matvec::Floats<kGroup>;

  // What the row holds now, if it is added to. For a listed run; early, so that nothing waits for it.
  static TANDEM_DEVICE Floats Fetch(const Block& block, int run) {
    Floats fetched = {};
    if (!block.job.accumulate) return fetched;
    const Row row = Find(block, run);
    if (row.present)
      ForEachInGroup(block, row, [&](int i, float* address) { fetched.of[i] = __ldcg(address); });
    return fetched;
  }

  // Once that has arrived, since the compiler may move a member to memory as soon as it is set.
  TANDEM_DEVICE Output(const Block& block, int run, const Floats& fetched) {
    const float bias = Bias(block, run);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) addends_.of[i] = fetched.of[i] + bias;
  }

  // Holds the barrier that ends a round. The next kernel waits for what follows it, so all else comes first.
  TANDEM_DEVICE void EndRound(const Block& block, const Round& round) {
    const Job& job = block.job;
    const int tile = round.run + OwnTile(block) - round.tile;
    const int slabs = tile >= 0 && tile < round.tiles ? round.slabs : 0;
    const Floats* sums =
        reinterpret_cast<const Floats*>(block.shared.sums) + tile * slabs * kSlabRows + OwnRow(block);
    auto& earlier = reinterpret_cast<Floats&>(block.shared.earlier_squares);
    const auto squares = [&] {
      return AddInOrder(
          round.first_slab > 0 ? earlier : Floats{}, job.input.kind == Input::kRmsNorm ? round.slabs : 0,
          [&](int slab) { return reinterpret_cast<const Floats*>(block.shared.squares)[slab]; });
    };
    Row row = {};
    Ending endings[kGroup] = {};
    float experts_bias = 0;
    if (round.ends_run) {
      row = Find(block, round.run);
      if (row.present) {
        if (kGroup == 1 && job.has_experts_bias) experts_bias = BiasOfChoices(block, round.run, row.index);
        const Floats totals = squares();
#pragma unroll
        for (int i = 0; i < kGroup; ++i)
          endings[i] = Ending::Of(job, block.team, totals.of[i], addends_.of[i]);
      }
    } else if (round.ends_window && block.seat.thread == 0) {
      earlier = squares();
    }
    AwaitSums();
    sums_ = AddInOrder(sums_, slabs, [&](int slab) { return sums[slab * kSlabRows]; });
    if (round.is_last) NoteEnd(job.end_times, blockDim.x - 1);
    if (!row.present) return;
    ForEachInGroup(block, row, [&](int i, float* address) {
      float result = endings[i].Apply(sums_.of[i]);
      if (kGroup == 1) result += experts_bias;
      if (kGroup == 1 && job.barrier != kNoBarrier)
        result = ExchangeOne(job.mailbox, block.shared.first_tag, job.barrier, row.index, result);
      *address = result;
      if (kGroup == 1 && row.is_hint) PostHint(job.hints, row.index, result);
    });
  }

 private:
  struct Row {
    bool present, is_hint;
    int index;
    float* address;
    int pitch;  // From one row of the group to the next.
  };

  static TANDEM_DEVICE int Rank(const Block& block) {
    return static_cast<int>(blockDim.x) - 1 - block.seat.thread;
  }
  static TANDEM_DEVICE int OwnTile(const Block& block) { return Rank(block) >> block.team.tile_shift; }
  static TANDEM_DEVICE int OwnRow(const Block& block) {
    return Rank(block) & ((1 << block.team.tile_shift) - 1);
  }

  static TANDEM_DEVICE Row Find(const Block& block, int run) {
    if (OwnTile(block) >= kMaxRunTiles) return {};
    const Target target = block.shared.targets[OwnTile(block)];
    const int row = OwnRow(block);
    return {row < target.rows, kCanOverlap && target.is_hint, target.first_row + row, target.out + row,
            kGroup > 1 ? PlaceOf(block, run).part->rows : 0};
  }

  static TANDEM_DEVICE Place PlaceOf(const Block& block, int run) {
    return Locate(block.job, block.team.first_tile + run + OwnTile(block));
  }

  // With the index in the group, and the address of its result.
  template <typename Visit>
  static TANDEM_DEVICE void ForEachInGroup(const Block& block, const Row& row, Visit visit) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (i == 0 || block.FirstRow() + i < block.job.rows) visit(i, row.address + i * row.pitch);
    }
  }

  static TANDEM_DEVICE float Bias(const Block& block, int run) {
    if (!block.job.has_bias || !Find(block, run).present) return 0;
    const Place place = PlaceOf(block, run);
    const float* bias = place.part->bias;
    return bias != nullptr ? bias[(place.offset << block.team.tile_shift) + OwnRow(block)] : 0;
  }

  // It comes last, since it has to wait for the choices.
  static TANDEM_DEVICE float BiasOfChoices(const Block& block, int run, int row) {
    const auto of = [&](const Part& part, int slot) {
      return ExpertsBias(part.bias, part.experts, part.rows, block.shared.chosen[slot], row);
    };
    if (!block.job.side_by_side) {
      const Place place = PlaceOf(block, run);
      return place.part->bias != nullptr ? of(*place.part, place.copy) : 0;
    }
    float sum = 0;
#pragma unroll 4
    for (int slot = 0; slot < block.job.used; ++slot)
      sum = fmaf(__ldca(&block.Choices()[slot].weight), of(block.job.parts[0], slot), sum);
    return sum;
  }

  Floats addends_;
  Floats sums_ = {};
};

}  // namespace tandem::cuda::matvec
