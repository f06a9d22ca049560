// The decode kernel: y = W f(x) for up to four matrices of any types, routed or not, in one launch.
//
// Work:    a block takes some tiles, and its warps take those tiles' slabs in turn, so a narrow matrix
//          keeps as many warps busy as a wide one. A thread then adds up each row of the result.
//          Each group of the step's rows has blocks of its own; with experts, a group is one row.
// Order:   a row's sum is taken slab by slab, whatever the launch's shape.
// Latency: all that needs no result of the previous kernel is done before waiting for it.
#pragma once

#include "kernels/cuda/matvec/matvec_output.cuh"

namespace tandem::cuda::matvec {

// The same registers either way. Only kernels that overlap have shapes of over 512 threads.
#if __CUDA_ARCH__ >= 900
constexpr int kMaxThreads = 1024;
#else
constexpr int kMaxThreads = 512;
#endif

// Several rows in floats need more registers: 80, and on a K80 all that they like. Code for Maxwell and
// Pascal has only 32 K for a block.
constexpr int kOldGroupThreads = 384;  // The most, where kernels do not overlap.
#if __CUDA_ARCH__ == 370
constexpr int kGroupThreads = 512, kGroupBlocks = 2;
#elif __CUDA_ARCH__ < 700
constexpr int kGroupThreads = kOldGroupThreads, kGroupBlocks = 2;
#else
constexpr int kGroupThreads = 768, kGroupBlocks = 1;
#endif
constexpr bool IsLean(int group, bool halves) { return group == 1 || halves; }
constexpr int MaxThreads(bool lean) { return lean ? kMaxThreads : kGroupThreads; }
constexpr int MinBlocks(bool lean) { return lean ? HalfSmBlocks() * 512 / kMaxThreads : kGroupBlocks; }

// With kHalves, the types that suit them go to the tensor cores.
template <int kGroup, bool kHalves>
__global__ void __launch_bounds__(MaxThreads(IsLean(kGroup, kHalves)), MinBlocks(IsLean(kGroup, kHalves)))
    Kernel(const Job job) {
  if (kHalves && !kHasTensorCores) return;
  using Output = matvec::Output<kGroup>;
  extern __shared__ float4 staged[];
  __shared__ Shared shared;
  const auto block = [&] { return Block{job, shared, reinterpret_cast<float*>(staged), kGroup}; };
  const bool chooses = kGroup == 1 && job.router_logits != nullptr;
  const bool is_told = kGroup == 1 && job.used != 0 && !chooses;
  if (job.early) LetNextStart();

  if (threadIdx.x < kWarp) {
    // The tag arrives by a copy, which no kernel overlaps. The choices may not be there yet, but the
    // previous kernel makes them before it lets this one start, so they are a good guess.
    const uint32_t first_tag = job.barrier != kNoBarrier ? __ldcg(job.first_tag) : 0;
    const int guess = is_told ? block().GuessChoice() : 0;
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
  block().ListTargets(0);
  __syncthreads();

  int expert = 0;
  if (chooses && lists) {
    const float* logits = job.router_logits + block().FirstRow() * job.experts;
    Logits hints = {};
    Ranked choice = {};
    if (kCanOverlap && job.hints != nullptr) {
      hints = AwaitHints(job.hints, job.experts);
      choice = ChooseQuickly(hints, job.experts, job.used);
    }
    const bool guessed = kCanOverlap && __any_sync(kAllLanes, choice.key != 0);
    if (guessed) block().ListItem(shared.round, draft, choice.expert);
    AwaitPrevious();
    NoteBegin(job.begin_times);
    if (!guessed || !WereRight(hints, logits, job.experts)) {
      choice = ChooseExperts(logits, job.experts, job.used, job.overlaps);
      block().ListItem(shared.round, draft, choice.expert);
    }
    expert = choice.expert;
    if (blockIdx.x == 0 && threadIdx.x < kWarp) {
      const ExpertChoice weighted = choice.Weighted(job.used, job.expert_scales);
      if (LaneId() < job.used) block().Choices()[LaneId()] = weighted;
    }
  }
  typename Output::Floats fetched = {};
  block().template Stage<kHalves>(shared.round, /*all_wait=*/is_told || job.accumulate, [&] {
    if (chooses) return;
    const auto here = block();
    if (is_told) expert = here.ReadChoice();
    LetNextStart();
    fetched = Output::Fetch(here, 0);
    NoteBegin(job.begin_times, blockDim.x - 1);
    if (kCanOverlap && is_told && job.hints != nullptr && blockIdx.x == 0) ClearHints(job.hints);
  });
  Output output(block(), 0, fetched);
  // Every warp comes to the same verdict on the guess.
  const bool misled = is_told && __any_sync(kAllLanes, expert != shared.chosen[block().seat.lane]);
  if (chooses || misled) {
    if (misled && lists) block().ListItem(shared.round, block().DraftItem(shared.round), expert);
    __syncthreads();
    if (threadIdx.x < kWarp) shared.chosen[threadIdx.x] = expert;
    LetNextStart();
  }

  for (int items = shared.round.items();;) {
    const int warp = Uniform(Seat().warp);
    const int count = Uniform(items);
    const bool loads_first = kCanOverlap && warp < count && warp < job.loading_warps;
    if (!loads_first) AwaitStaging(1);
    if (warp < count) {
      const Work work = {shared.items, count, block().staged, shared.table, shared.sums, loads_first};
      WithFormat(static_cast<DType>(Uniform(static_cast<int>(shared.team.type))),
                 [&](auto format) { MultiplyItems<kGroup, kHalves>(format, work); });
    }
    if (Uniform(Seat().warp < shared.round.done_warps ? 1 : 0) != 0) return AwaitSums();
    const Round round = shared.round;
    output.EndRound(block(), round);
    if (Uniform(round.is_last) != 0) return;

    const Round next = round.Next(job, shared.team);
    if (round.ends_run) block().ListTargets(next.run);
    const bool restages = next.first_slab != round.first_slab;
    if (restages) block().ListSources(next);
    if (const auto here = block(); here.Lists(next))
      here.ListItem(next, here.DraftItem(next), shared.chosen[here.seat.lane]);
    if (threadIdx.x == 0) shared.round = next;
    __syncthreads();
    if (round.ends_run) output = Output(block(), next.run, Output::Fetch(block(), next.run));
    if (restages) block().template Stage<kHalves>(next, /*all_wait=*/false, [] {});
    items = next.items();
  }
}

}  // namespace tandem::cuda::matvec
