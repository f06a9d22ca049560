// Describes each kind of product as a job for the one decode kernel, and sizes its launch.
#include "kernels/cuda/matvec.cuh"

#include <algorithm>
#include <cmath>

namespace tandem::cuda {
namespace {

using matvec::Job;
using matvec::Part;
using matvec::Team;

int TileRows(DType type) { return IsQuantized(type) ? kSlabRows : matvec::kPlainRows; }

Team TeamFor(DType type, int first_tile) {
  Team team = {0, 0, first_tile, 0, type, TileRows(type), static_cast<int>(RowBytes(type, kSlabCols)), 0};
  WithFormat(type, [&](auto tag) {
    using Format = typename decltype(tag)::Type;
    if constexpr (Format::kQuantized) team.code_bits = Format::kBits;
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

void Stack(Job& job, const Matrix& matrix, int used, const float* bias, float* out) {
  if (matrix.rows_in_range() == 0) return;
  Team* team = job.team_count > 0 ? &job.teams[job.team_count - 1] : nullptr;
  Part& part = job.parts[job.part_count++] = PartFor(matrix, used, out);
  part.bias = bias;
  part.first_tile = matrix.first_row / TileRows(matrix.type);
  part.span = CeilDiv(matrix.rows_in_range(), TileRows(matrix.type));
  part.first = team != nullptr ? team->first_tile + team->tiles : 0;
  if (team == nullptr || team->type != matrix.type)
    team = &(job.teams[job.team_count++] = TeamFor(matrix.type, part.first));
  team->tiles += part.copies * part.span;
}

// Shares the blocks among the teams by their bytes, and returns how many are used.
int AssignBlocks(Job& job, int blocks) {
  const auto bytes = [](const Team& team) {
    return static_cast<double>(team.tiles) * team.tile_rows * team.row_bytes;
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
    assigned += team.blocks;
    remaining -= bytes(team);
  }
  return assigned;
}

// Covers `slabs` columns of slabs from `first` on, in windows that fit shared memory.
void LaunchWindows(Queue& queue, Job job, int first, int slabs, int rows) {
  const int barrier = job.barrier;
  const int windows = std::max(1, CeilDiv(slabs, matvec::kMaxSlabs));
  int tiles = 0;
  for (int i = 0; i < job.team_count; ++i) tiles += job.teams[i].tiles;
  for (int window = 0; window < windows && tiles > 0 && queue.error == cudaSuccess; ++window) {
    job.first_slab = first + slabs * window / windows;
    job.slabs = first + slabs * (window + 1) / windows - job.first_slab;
    job.barrier = window == windows - 1 ? barrier : kNoBarrier;
    job.round_tiles =
        matvec::kRoundItems / std::max(job.slabs, matvec::kRoundItems * kSlabRows / matvec::kThreads);
    const size_t shared_bytes = sizeof(float) * matvec::kStagedPitch * job.slabs;

    // All blocks are resident at once, so one that waits for another die holds up none of its own. A
    // short kernel leaves room for the next, which fetches its weights meanwhile.
    int per_sm = 0;
    queue.error = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, matvec::Kernel, matvec::kThreads,
                                                                shared_bytes);

    const bool is_short = tiles * job.slabs * rows < queue.sms * matvec::kRoundItems;
    if (queue.dependent_launch && is_short) per_sm = std::min(per_sm, matvec::kBlocksPerSm - 1);
    const int blocks = AssignBlocks(job, CeilDiv(queue.sms * per_sm, rows));
    Launch(queue, matvec::Kernel, {dim3(blocks, rows), matvec::kThreads, shared_bytes}, job);

    job.accumulate = true;
    for (Part& part : job.parts) part.bias = nullptr;
  }
}

Job JobWithBarrier(int barrier, const Step& step, const Mailbox& mailbox) {
  Job job = {};
  job.barrier = barrier;
  job.first_tag = step.first_tag;
  job.mailbox = mailbox;
  return job;
}

}  // namespace

void LaunchMatVec(Queue& queue, const ProjectOp& op, const Step& step, const Mailbox& mailbox) {
  Job job = JobWithBarrier(op.barrier, step, mailbox);
  job.input = op.input;
  job.accumulate = op.accumulate;
  for (int i = 0; i < op.target_count; ++i)
    Stack(job, op.targets[i].matrix, 0, op.targets[i].bias, op.targets[i].out);
  LaunchWindows(queue, job, 0, job.parts[0].slabs, step.rows);
}

void LaunchMatVec(Queue& queue, const ExpertsUpOp& op, const Step& step) {
  Job job = JobWithBarrier(kNoBarrier, step, {});
  job.input = op.input;
  job.router_logits = op.router_logits;
  job.experts = op.gate.count;
  job.used = op.used;
  job.choices = op.choices;
  Stack(job, op.gate, op.used, nullptr, op.gate_out);
  Stack(job, op.up, op.used, nullptr, op.up_out);
  Stack(job, op.shared_gate, 0, nullptr, op.shared_gate_out);
  Stack(job, op.shared_up, 0, nullptr, op.shared_up_out);
  if (job.part_count == 0) LaunchChoose(queue, op, step.rows);
  LaunchWindows(queue, job, 0, job.parts[0].slabs, step.rows);
}

// The chosen experts' matrices and the shared one lie side by side, as one wide matrix.
void LaunchMatVec(Queue& queue, const ExpertsDownOp& op, const Step& step, const Mailbox& mailbox) {
  Job job = JobWithBarrier(op.barrier, step, mailbox);
  job.side_by_side = true;
  job.input.kind = Input::kSwiGlu;
  job.accumulate = op.accumulate;
  job.used = op.used;
  job.choices = const_cast<ExpertChoice*>(op.choices);
  job.shared_logit = op.shared_logit;
  job.part_count = 2;
  Part& routed = job.parts[0] = PartFor(op.down, op.used, op.out);
  Part& shared = job.parts[1] = PartFor(op.shared_down, 0, op.out);
  routed.span = routed.slabs;
  routed.x = op.up;
  routed.gate = op.gate;
  shared.span = shared.slabs;
  shared.first = routed.copies * routed.slabs;
  shared.x = op.shared_up;
  shared.gate = op.shared_gate;

  const auto launch = [&](DType type, int first, int slabs) {
    job.teams[0] = TeamFor(type, op.down.first_row / TileRows(type));
    job.teams[0].tiles = CeilDiv(op.down.rows_in_range(), TileRows(type));
    job.team_count = 1;
    LaunchWindows(queue, job, first, slabs, step.rows);
  };
  if (routed.slabs > 0 && shared.slabs > 0 && op.down.type != op.shared_down.type) {
    job.barrier = kNoBarrier;
    launch(op.down.type, 0, shared.first);
    job.barrier = op.barrier;
    job.accumulate = true;
    launch(op.shared_down.type, shared.first, shared.slabs);
  } else {
    launch(routed.slabs > 0 ? op.down.type : op.shared_down.type, 0, shared.first + shared.slabs);
  }
}

}  // namespace tandem::cuda
