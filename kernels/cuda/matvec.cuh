// The decode kernel for one row: y = W f(x) for up to four matrices of any types, routed or not, in one
// launch.
//
// Work:    a block takes some tiles, and its warps take those tiles' slabs in turn, so a narrow matrix
//          keeps as many warps busy as a wide one. A thread then adds up each row of the result.
// Order:   a row's sum is taken slab by slab, whatever the launch's shape.
// Latency: all that needs no result of the previous kernel is done before waiting for it.
#pragma once

#include "kernels/cuda/mailbox.cuh"
#include "kernels/cuda/matvec_block.cuh"
#include "kernels/cuda/stopwatch.cuh"

namespace tandem::cuda::matvec {

// A thread's row of the result.
class Output {
 public:
  TANDEM_DEVICE Output(const Block& block, int run) {
    if (run + OwnTile(block) >= block.team.tiles) return;
    const Row row = Find(block, run);
    if (row.index < row.part->rows) address_ = row.part->out + row.copy * row.part->rows + row.index;
  }

  // Early, so that nothing waits for it.
  TANDEM_DEVICE void FetchAddend(const Job& job) {
    if (job.accumulate && address_ != nullptr) addend_ = __ldcg(address_);
  }

  // Holds the barrier that ends a round.
  TANDEM_DEVICE void Add(const Block& block, const Round& round) {
    const int tile = round.run + OwnTile(block) - round.tile;
    const int slabs = round.slabs;
    const bool owns = tile >= 0 && tile < round.tiles;
    if (owns && block.job.input.kind == Input::kRmsNorm)
      squares_ = AddInOrder(squares_, slabs, [&](int slab) { return block.shared.squares[slab]; });
    const float* sums = block.shared.sums + tile * slabs * kSlabRows + OwnRow(block);
    __syncthreads();
    if (owns) sum_ = AddInOrder(sum_, slabs, [&](int slab) { return sums[slab * kSlabRows]; });
  }

  TANDEM_DEVICE void Write(const Block& block, int run) const {
    if (address_ == nullptr) return;
    const Job& job = block.job;
    float bias = 0;
    if (job.has_bias) {
      const Row row = Find(block, run);
      if (row.part->bias != nullptr) bias = row.part->bias[row.index];
    }
    float result = Finish(job, block.team, sum_, squares_, addend_ + bias);
    if (job.barrier != kNoBarrier) {
      const int index = static_cast<int>(address_ - job.parts[0].out);
      result = ExchangeOne(job.mailbox, block.shared.first_tag, job.barrier, index, result);
    }
    *address_ = result;
  }

 private:
  struct Row {
    const Part* part;
    int copy;
    int index;
  };

  static TANDEM_DEVICE int OwnTile(const Block& block) { return block.seat.thread >> block.team.tile_shift; }
  static TANDEM_DEVICE int OwnRow(const Block& block) {
    return block.seat.thread & ((1 << block.team.tile_shift) - 1);
  }

  static TANDEM_DEVICE Row Find(const Block& block, int run) {
    const Job& job = block.job;
    const int tile = block.team.first_tile + run + OwnTile(block);
    const Place place = job.side_by_side ? Place{job.parts, 0, tile} : Locate(job, tile);
    return {place.part, place.copy, (place.offset << block.team.tile_shift) + OwnRow(block)};
  }

  float* address_ = nullptr;  // Null for padding.
  float addend_ = 0;
  float sum_ = 0;
  float squares_ = 0;
};

// The same registers either way. Only kernels that overlap have shapes of over 512 threads.
#if __CUDA_ARCH__ >= 900
constexpr int kMaxThreads = 1024;
#else
constexpr int kMaxThreads = 512;
#endif

__global__ void __launch_bounds__(kMaxThreads, HalfSmBlocks() * 512 / kMaxThreads) Kernel(const Job job) {
  extern __shared__ float4 staged[];
  __shared__ Shared shared;
  const auto block = [&] { return Block{job, shared, reinterpret_cast<float*>(staged)}; };
  const bool chooses = job.router_logits != nullptr;
  const bool is_told = job.used != 0 && !chooses;
  if (job.early) LetNextStart();

  if (threadIdx.x < kWarp) {
    // The tag arrives by a copy, which no kernel overlaps. The choices may not be there yet, but the
    // previous kernel makes them before it lets this one start, so they are a good guess.
    const uint32_t first_tag = job.barrier != kNoBarrier ? __ldcg(job.first_tag) : 0;
    const int guess = is_told ? block().ReadChoice() : 0;
    const Team team = TeamOfBlock(job);
    shared.round = Round::At(job, team, 0, 0, 0);
    shared.team = team;
    shared.first_tag = first_tag;
    shared.chosen[threadIdx.x] = guess;
  }
  __syncthreads();
  Draft draft = {};
  const bool lists = block().Lists(shared.round);
  if (lists) draft = block().DraftItem(shared.round);
  if (const auto here = block(); lists && !chooses)
    here.ListItem(shared.round, draft, shared.chosen[here.seat.lane]);
  block().ListSources(shared.round);
  CopyTable(shared.team, shared.table);
  if (job.overlaps) PrefetchWeights(job.input, job.parts[0].cols);
  Output output(block(), 0);
  __syncthreads();

  AwaitPrevious();
  NoteBegin(job.begin_times);
  if (!chooses) LetNextStart();
  output.FetchAddend(job);
  int expert = is_told ? block().ReadChoice() : 0;
  if (chooses && lists) {
    const Ranked choice = ChooseExperts(job.router_logits, job.experts, job.used);
    expert = choice.expert;
    block().ListItem(shared.round, draft, expert);
    if (blockIdx.x == 0 && threadIdx.x < kWarp) {
      const ExpertChoice weighted = choice.Weighted(job.used);
      if (LaneId() < job.used) job.choices[LaneId()] = weighted;
    }
  }
  block().Stage(shared.round);
  // Every warp comes to the same verdict on the guess.
  const bool misled = is_told && __any_sync(kAllLanes, expert != shared.chosen[block().seat.lane]);
  if (chooses || misled) {
    if (misled && lists) block().ListItem(shared.round, draft, expert);
    __syncthreads();
    if (threadIdx.x < kWarp) shared.chosen[threadIdx.x] = expert;
    LetNextStart();
  }

  for (int items = shared.round.items();;) {
    const Work work = {shared.items, Uniform(items), block().staged, shared.table, shared.sums, job.overlaps};
    WithFormat(static_cast<DType>(Uniform(static_cast<int>(shared.team.type))),
               [&](auto format) { MultiplyItems(format, work); });
    const Round round = shared.round;
    output.Add(block(), round);
    if (round.is_last) NoteEnd(job.end_times);
    if (round.ends_run) output.Write(block(), round.run);
    if (Uniform(round.is_last) != 0) return;

    const Round next = round.Next(job, shared.team);
    if (round.ends_run) {
      output = Output(block(), next.run);
      output.FetchAddend(job);
    }
    const bool restages = next.first_slab != round.first_slab;
    if (restages) block().ListSources(next);
    if (const auto here = block(); here.Lists(next))
      here.ListItem(next, here.DraftItem(next), shared.chosen[here.seat.lane]);
    if (threadIdx.x == 0) shared.round = next;
    __syncthreads();
    if (restages) block().Stage(next);
    items = next.items();
  }
}

}  // namespace tandem::cuda::matvec
