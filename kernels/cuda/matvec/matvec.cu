// Describes each kind of product as a job, and sizes its launch.
#include "kernels/cuda/matvec/matvec.cuh"

#include <algorithm>
#include <cmath>

namespace tandem::cuda {
namespace {

using matvec::Job;
using matvec::Part;
using matvec::Team;

int TileRows(DType type) { return IsQuantized(type) ? kSlabRows : matvec::kPlainRows; }

template <typename Format, typename Inputs>
void SetFactors(Team& team) {
  const auto unshift = [](int col) {
    return std::ldexp(1.0F, Inputs::kInputExponent - Inputs::template Place<Format>(col));
  };
  constexpr int kProductExponent = Inputs::kInputExponent - Inputs::kDenormalExponent;
  team.unshift[0] = {unshift(0), unshift(1), unshift(2), unshift(3)};
  team.unshift[1] = {unshift(4), unshift(5), unshift(6), unshift(7)};
  team.result_factor = std::ldexp(Format::Side::kUnit, -kProductExponent);
  team.sum_factor = std::ldexp(Format::kZero != 0 ? -Format::kZero : 1.0F, kProductExponent);
}

Team TeamFor(const Queue& queue, int rows, DType type, int first_tile) {
  Team team = {};
  team.first_tile = first_tile;
  team.type = type;
  team.tile_shift = std::ilogb(TileRows(type));
  team.row_bytes = static_cast<int>(RowBytes(type, kSlabCols));
  team.unshift[0] = team.unshift[1] = {1, 1, 1, 1};
  team.result_factor = 1;
  WithFormat(type, [&](auto tag) {
    using Format = typename decltype(tag)::Type;
    if constexpr (Format::kQuantized) {
      team.halves = MatVecUsesHalves(queue.arithmetic, type, rows);
      team.halves ? SetFactors<Format, matvec::HalfInputs<1>>(team)
                  : SetFactors<Format, matvec::FloatInputs<1>>(team);
      team.quantized = true;
      team.has_table = Format::kTableWords > 0;
    }
  });
  return team;
}

// `used` is 0 for a matrix that is not routed.
Part PartFor(const Matrix& matrix, int used, float* out) {
  Part part = {};
  part.data = matrix.data;
  part.expert_bytes = used > 0 ? ExpertBytes(matrix) : 0;
  part.rows = matrix.rows;
  part.cols = matrix.cols;
  part.slabs = SlabCount(matrix);
  part.experts = matrix.count;
  part.copies = std::max(used, 1);
  part.out = out;
  return part;
}

void Stack(const Queue& queue, Job& job, const Matrix& matrix, int used, const float* bias, float* out) {
  if (matrix.rows_in_range() == 0) return;
  Team* team = job.team_count > 0 ? &job.teams[job.team_count - 1] : nullptr;
  Part& part = job.parts[job.part_count++] = PartFor(matrix, used, out);
  part.bias = bias;
  (used > 0 ? job.has_experts_bias : job.has_bias) |= bias != nullptr;
  part.first_tile = matrix.first_row / TileRows(matrix.type);
  part.span = CeilDiv(matrix.rows_in_range(), TileRows(matrix.type));
  part.first = team != nullptr ? team->first_tile + team->tiles : 0;
  if (team == nullptr || team->type != matrix.type)
    team = &(job.teams[job.team_count++] = TeamFor(queue, job.rows, matrix.type, part.first));
  team->tiles += part.copies * part.span;
}

// Shares the blocks among the teams by their bytes, and returns how many are used.
int AssignBlocks(Job& job, int blocks) {
  const auto bytes = [](const Team& team) {
    return static_cast<double>(team.tiles) * TileRows(team.type) * team.row_bytes;
  };
  double remaining = 0;
  for (int i = 0; i < job.team_count; ++i) remaining += bytes(job.teams[i]);
  int assigned = 0;
  for (int i = 0; i < job.team_count; ++i) {
    Team& team = job.teams[i];
    const int most = std::max(1, std::min(team.tiles, blocks - assigned - (job.team_count - 1 - i)));
    team.first_block = assigned;
    team.blocks =
        std::clamp(static_cast<int>(std::lround((blocks - assigned) * bytes(team) / remaining)), 1, most);
    team.tiles_each = team.tiles / team.blocks;
    team.spare_tiles = team.tiles % team.blocks;
    assigned += team.blocks;
    remaining -= bytes(team);
  }
  return assigned;
}

struct BlockShape {
  int threads;
  int most_per_sm;
};
constexpr BlockShape kShapes[kOverlappedMatVecShapes] = {{512, 1}, {512, 2}, {512, 4}, {256, 2}, {256, 8},
                                                         {384, 2}, {384, 1}, {576, 1}, {640, 1}};

// Where kernels overlap, all but the longest leave registers for the next, which meanwhile finds and fetches
// its weights. The shortest have a warp for every slab.
Tuning RuleOfThumb(const Queue& queue, const Job& job, int tiles, int group, bool lean) {
  const int slabs_per_sm = CeilDiv(tiles, queue.sms) * job.slabs * (lean ? group : 1);
  const bool is_long = !queue.dependent_launch || slabs_per_sm > 64;
  // Floats for a group leave registers for 768 threads. Of two short blocks that fit, both often land on one
  // multiprocessor, and each stages the whole input.
  if (group > 1 && is_long && !lean) return {6, false};
  if (group > 1 && queue.dependent_launch && slabs_per_sm > 12)
    return {is_long && slabs_per_sm > 8 * job.slabs ? 3 : 9, false};
  if (is_long) return {3, false};
  if (slabs_per_sm > 20) return {6, false};
  return {slabs_per_sm <= 12 ? 7 : (slabs_per_sm <= 18 ? 8 : 9), !job.side_by_side};
}

// Where kernels overlap, a multiprocessor holds few warps of each, so a warp's first load is under way while
// the block finishes staging. But a few warps that stage do not keep the many waiting for that.
int LoadingWarps(const Job& job, int warps, int group) {
  if (!job.overlaps) return 0;
  const int staging = job.slabs * group;
  return 2 * staging <= warps && job.router_logits == nullptr ? warps - staging : warps;
}

// Groups of rows run side by side, in as few full waves as give each of them a block or two for each team.
int BlocksOfGroup(const Job& job, int resident, int groups) {
  constexpr int kMostWaves = 8;
  for (int waves = 1; waves < kMostWaves && groups > 1; ++waves) {
    const int blocks = waves * resident / groups;
    if (blocks >= 2 * job.team_count && 100 * blocks * groups >= 95 * waves * resident) return blocks;
  }
  return std::max(1, (groups > 1 ? kMostWaves : 1) * resident / groups);
}

auto KernelFor(int group, bool halves) {
  static_assert(kMaxHalfGroup == 2 && kMaxMatVecGroup == 4);
  if (halves) return group == 1 ? matvec::Kernel<1, true> : matvec::Kernel<2, true>;
  return group == 1 ? matvec::Kernel<1, false>
                    : (group == 2 ? matvec::Kernel<2, false> : matvec::Kernel<4, false>);
}

int GroupFor(const Queue& queue, const Job& job, int tiles) {
  const bool halves =
      std::any_of(job.teams, job.teams + job.team_count, [](const Team& team) { return team.halves; });
  int group = job.used > 0 ? 1 : MatVecGroup(job.rows, halves);
  // A small matrix, such as a router, leaves room on a large die for more groups.
  while (group > 1 && tiles * CeilDiv(job.rows, group / 2) <= (halves ? 1 : 2) * queue.sms) group /= 2;
  return group;
}

void LaunchBlocks(Queue& queue, Job& job, int tiles) {
  const int group = GroupFor(queue, job, tiles);
  const int groups = CeilDiv(job.rows, group);
  // Also for types that stay in floats: a layer that keeps to one kernel finds its code in the cache.
  const bool halves = MatVecUsesHalves(queue.arithmetic, job.rows) && group <= kMaxHalfGroup;
  const bool lean = matvec::IsLean(group, halves);
  const Tuning tuning =
      queue.tuning.shape > 0 ? queue.tuning : RuleOfThumb(queue, job, tiles * groups, group, lean);
  BlockShape shape = kShapes[tuning.shape - 1];
  if (!lean && !queue.dependent_launch) shape.threads = std::min(shape.threads, matvec::kOldGroupThreads);
  job.early = tuning.early;
  job.window_slabs = job.slabs > 0 ? CeilDiv(job.slabs, CeilDiv(job.slabs * group, kMaxStaged)) : 1;
  job.round_tiles = kRoundSlabs / group / job.window_slabs;
  job.loading_warps = LoadingWarps(job, shape.threads / kWarp, group);
  const size_t shared_bytes = size_t{matvec::kStagedBytes} * job.window_slabs * group;
  const auto kernel = KernelFor(group, halves);

  // One row's blocks are all resident at once, so one that waits for another die holds up none of its own.
  int per_sm = 0;
  queue.error = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, kernel, shape.threads, shared_bytes);
  const int resident = queue.sms * std::min(per_sm, shape.most_per_sm);
  const int blocks = AssignBlocks(job, BlocksOfGroup(job, resident, groups));
  Launch(queue, kernel, {dim3(blocks, groups), shape.threads, shared_bytes}, job);
}

// Covers `slabs` columns of slabs from `first` on.
void LaunchJob(Queue& queue, Job job, int first, int slabs) {
  int tiles = 0;
  for (int i = 0; i < job.team_count; ++i) tiles += job.teams[i].tiles;
  if (tiles == 0 || queue.error != cudaSuccess) return;
  job.overlaps = queue.dependent_launch;
  job.aligned = job.parts[0].cols % 4 == 0 && job.parts[1].cols % 4 == 0;
  job.first_slab = first;
  job.slabs = slabs;
  if (job.rows > 1 && job.barrier != kNoBarrier) {
    queue.error = cudaErrorInvalidValue;
    return;
  }
  LaunchBlocks(queue, job, tiles);
}

Job JobFor(const Step& step, int barrier, const Mailbox& mailbox) {
  Job job = {};
  job.rows = step.rows;
  job.begin_times = job.end_times = step.times;
  job.barrier = barrier;
  job.first_tag = step.first_tag;
  job.mailbox = mailbox;
  return job;
}

}  // namespace

void LaunchMatVec(Queue& queue, const ProjectOp& op, const Step& step, const Mailbox& mailbox) {
  Job job = JobFor(step, op.barrier, mailbox);
  job.input = op.input;
  job.accumulate = op.accumulate;
  for (int i = 0; i < op.target_count; ++i)
    Stack(queue, job, op.targets[i].matrix, 0, op.targets[i].bias, op.targets[i].out);
  const Matrix& first = op.targets[0].matrix;
  const bool may_route = step.rows == 1 && !IsQuantized(first.type) && first.rows <= kHints &&
                         first.rows > 0 && first.rows_in_range() == first.rows;
  job.hints = may_route ? queue.hints : nullptr;
  LaunchJob(queue, job, 0, job.parts[0].slabs);
  if (job.hints != nullptr) queue.hinted = op.targets[0].out;
}

void LaunchMatVec(Queue& queue, const ExpertsUpOp& op, const Step& step) {
  Job job = JobFor(step, kNoBarrier, {});
  job.input = op.input;
  job.router_logits = op.router_logits;
  if (queue.follows_kernel && queue.hinted == op.router_logits) job.hints = queue.hints;
  job.expert_scales = op.expert_scales;
  job.experts = op.gate.count;
  job.used = op.used;
  job.choices = op.choices;
  Stack(queue, job, op.gate, op.used, op.gate_bias, op.gate_out);
  Stack(queue, job, op.up, op.used, op.up_bias, op.up_out);
  Stack(queue, job, op.shared_gate, 0, nullptr, op.shared_gate_out);
  Stack(queue, job, op.shared_up, 0, nullptr, op.shared_up_out);
  if (job.part_count == 0) LaunchChoose(queue, Routing::Of(op, step.rows), step.times);
  LaunchJob(queue, job, 0, job.parts[0].slabs);
}

// The chosen experts' matrices and the shared one lie side by side, as one wide matrix.
void LaunchMatVec(Queue& queue, const ExpertsDownOp& op, const Step& step, const Mailbox& mailbox) {
  Job job = JobFor(step, op.barrier, mailbox);
  job.side_by_side = true;
  job.input.kind = op.activation;
  job.accumulate = op.accumulate;
  job.used = op.used;
  job.choices = const_cast<ExpertChoice*>(op.choices);
  job.shared_logit = op.shared_logit;
  job.hints = queue.hints;
  job.part_count = 2;
  Part& routed = job.parts[0] = PartFor(op.down, op.used, op.out);
  Part& shared = job.parts[1] = PartFor(op.shared_down, 0, op.out);
  routed.span = routed.slabs;
  routed.x = op.up;
  routed.gate = op.gate;
  routed.bias = op.bias;
  job.has_experts_bias = op.bias != nullptr && routed.slabs > 0;
  shared.span = shared.slabs;
  shared.first = routed.copies * routed.slabs;
  shared.x = op.shared_up;
  shared.gate = op.shared_gate;

  const auto launch = [&](DType type, int first, int slabs) {
    job.teams[0] = TeamFor(queue, job.rows, type, op.down.first_row / TileRows(type));
    job.teams[0].tiles = CeilDiv(op.down.rows_in_range(), TileRows(type));
    job.team_count = 1;
    LaunchJob(queue, job, first, slabs);
  };
  if (routed.slabs > 0 && shared.slabs > 0 && op.down.type != op.shared_down.type) {
    job.barrier = kNoBarrier;
    job.end_times = nullptr;
    launch(op.down.type, 0, shared.first);
    std::swap(job.begin_times, job.end_times);
    job.barrier = op.barrier;
    job.accumulate = true;
    job.has_experts_bias = false;
    launch(op.shared_down.type, shared.first, shared.slabs);
  } else {
    launch(routed.slabs > 0 ? op.down.type : op.shared_down.type, 0, shared.first + shared.slabs);
  }
}

}  // namespace tandem::cuda
