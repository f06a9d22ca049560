// The decode kernel: y = W f(x) for up to four matrices of any types, routed or not, in one launch.
//
// Work:    a block takes some tiles, and its warps take those tiles' slabs in turn, so a narrow matrix
//          keeps as many warps busy as a wide one. A thread then adds up each row of the result.
// Traffic: each weight is read once for kInputs rows of the step.
// Order:   a row's sum is taken slab by slab, whatever the launch's shape or the step's other rows.
// Latency: all that needs no result of the previous kernel is done before waiting for it.
#pragma once

#include "kernels/cuda/mailbox.cuh"
#include "kernels/cuda/matvec_block.cuh"
#include "kernels/cuda/stopwatch.cuh"

namespace tandem::cuda::matvec {

// A thread's row of the result, for each input.
template <int kInputs>
class Output {
 public:
  TANDEM_DEVICE Output(const Block<kInputs>& block, int run) {
    if (run + OwnTile(block) >= block.team.tiles) return;
    const Row row = Find(block, run);
    if (row.index >= row.part->rows) return;
    address_ = row.part->out + static_cast<size_t>(row.run) * row.part->rows + row.index;
    pitch_ = row.part->rows;
  }

  // Early, so that nothing waits for it.
  TANDEM_DEVICE void FetchAddends(const Job& job) {
    if (!job.accumulate || address_ == nullptr) return;
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      if (input == 0 || Block<kInputs>::FirstRow() + input < job.rows)
        addends_[input] = __ldcg(address_ + input * pitch_);
    }
  }

  // Holds the barrier that ends a round.
  TANDEM_DEVICE void Add(const Block<kInputs>& block, const Round& round) {
    const int tile = round.run + OwnTile(block) - round.tile;
    const int slabs = round.slabs;
    const bool owns = tile >= 0 && tile < round.tiles;
    if (owns && block.job.input.kind == Input::kRmsNorm) AddUp(block.shared.squares, 1, slabs, squares_);
    const float* sums = block.shared.sums + tile * slabs * kInputs * kSlabRows + OwnRow(block);
    __syncthreads();
    if (owns) AddUp(sums, kSlabRows, slabs, sums_);
  }

  TANDEM_DEVICE void Write(const Block<kInputs>& block, int run) const {
    if (address_ == nullptr) return;
    const Job& job = block.job;
    float bias = 0;
    if (job.has_bias) {
      const Row row = Find(block, run);
      if (row.part->bias != nullptr) bias = row.part->bias[row.index];
    }
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      if (input > 0 && block.FirstRow() + input >= job.rows) break;
      float sum = sums_[input] * block.team.result_factor;
      if (job.input.kind == Input::kRmsNorm)
        sum *= RmsScale(squares_[input], job.parts[0].cols, job.input.eps);
      sum += addends_[input] + bias;
      if (kInputs == 1 && job.barrier != kNoBarrier) {
        const int index = static_cast<int>(address_ - job.parts[0].out);
        sum = ExchangeOne(job.mailbox, block.shared.first_tag, job.barrier, index, sum);
      }
      address_[input * pitch_] = sum;
    }
  }

 private:
  struct Row {
    const Part* part;
    int run;  // Of the part's `out`.
    int index;
  };

  static TANDEM_DEVICE int OwnTile(const Block<kInputs>& block) {
    return block.seat.thread >> block.team.tile_shift;
  }
  static TANDEM_DEVICE int OwnRow(const Block<kInputs>& block) {
    return block.seat.thread & ((1 << block.team.tile_shift) - 1);
  }

  static TANDEM_DEVICE Row Find(const Block<kInputs>& block, int run) {
    const Job& job = block.job;
    const int tile = block.team.first_tile + run + OwnTile(block);
    const Place place = job.side_by_side ? Place{job.parts, 0, tile} : Locate(job, tile);
    return {place.part, block.FirstRow() * (job.side_by_side ? 1 : place.part->copies) + place.copy,
            (place.offset << block.team.tile_shift) + OwnRow(block)};
  }

  // `parts` is [slabs][kInputs], `stride` apart. Several loads are under way at once.
  static TANDEM_DEVICE void AddUp(const float* parts, int stride, int slabs, float (&totals)[kInputs]) {
    constexpr int kBatch = 8;
#pragma unroll 1
    for (; slabs > 0; slabs -= kBatch / kInputs, parts += kBatch * stride) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) totals[i % kInputs] += i / kInputs < slabs ? parts[i * stride] : 0;
    }
  }

  float* address_ = nullptr;  // Of the first input's. Null for padding.
  int pitch_ = 0;
  float addends_[kInputs] = {};
  float sums_[kInputs] = {};
  float squares_[kInputs] = {};
};

// Blocks along x share the tiles; y is the group of kInputs rows of the step. Only dense matrices take more
// than one input.
template <int kInputs>
__global__ void __launch_bounds__(kMaxThreads, HalfSmBlocks() - (kInputs > 1)) Kernel(const Job job) {
  extern __shared__ float4 staged[];
  __shared__ Shared<kInputs> shared;
  const auto block = [&] { return Block<kInputs>{job, shared, reinterpret_cast<float*>(staged)}; };
  const bool chooses = kInputs == 1 && job.router_logits != nullptr;
  const bool is_told = kInputs == 1 && job.used != 0 && !chooses;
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
  if (const auto here = block(); !chooses && here.Lists(shared.round))
    here.ListItems(shared.round, shared.chosen[here.seat.lane]);
  block().ListSources(shared.round);
  block().CopyTable();
  if (blockIdx.x == 0) PrefetchWeights(job.input, job.parts[0].cols);
  Output<kInputs> output(block(), 0);
  __syncthreads();

  AwaitPrevious();
  NoteBegin(job.begin_times);
  if (!chooses) LetNextStart();
  output.FetchAddends(job);
  int expert = is_told ? block().ReadChoice() : 0;
  if (const auto here = block(); chooses && here.Lists(shared.round)) {
    expert = here.Choose();
    here.ListItems(shared.round, expert);
  }
  block().Stage(shared.round);
  // Every warp comes to the same verdict on the guess.
  const bool misled = is_told && __any_sync(kAllLanes, expert != shared.chosen[block().seat.lane]);
  if (chooses || misled) {
    if (const auto here = block(); misled && here.Lists(shared.round)) here.ListItems(shared.round, expert);
    __syncthreads();
    if (threadIdx.x < kWarp) shared.chosen[threadIdx.x] = expert;
    LetNextStart();
  }

  for (int items = shared.round.items();;) {
    const Work work = {shared.items, Uniform(items), block().staged, shared.table, shared.sums};
    WithFormat(static_cast<DType>(Uniform(static_cast<int>(shared.team.type))),
               [&](auto format) { MultiplyItems<kInputs>(format, work); });
    const Round round = shared.round;
    output.Add(block(), round);
    if (round.is_last) NoteEnd(job.end_times);
    if (round.ends_run) output.Write(block(), round.run);
    if (Uniform(round.is_last) != 0) return;

    const Round next = round.Next(job, shared.team);
    if (round.ends_run) {
      output = Output<kInputs>(block(), next.run);
      output.FetchAddends(job);
    }
    const bool restages = next.first_slab != round.first_slab;
    if (restages) block().ListSources(next);
    if (const auto here = block(); here.Lists(next)) here.ListItems(next, shared.chosen[here.seat.lane]);
    if (threadIdx.x == 0) shared.round = next;
    __syncthreads();
    if (restages) block().Stage(next);
    items = next.items();
  }
}

}  // namespace tandem::cuda::matvec
