// The kernels, as host code sees them. Files that nvcc compiles implement these, and use no Abseil.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/layout.h"
#include "kernels/cuda/scratch.h"
#include "kernels/mailbox.h"
#include "kernels/ops.h"

namespace tandem::cuda {

// How an op is launched. It changes no result.
struct Tuning {
  int shape = 0;       // From 1 to the op's count of shapes, below. 0: as a rule of thumb has it.
  bool early = false;  // The next kernel may start before this one has its input, not only after.
};

constexpr int kHints = 256;

// A die's stream, and what launches need to know about the die.
struct Queue {
  cudaStream_t stream = nullptr;
  int sms = 0;
  int shared_bytes = 0;  // The most that a block may ask for.
  Arithmetic arithmetic;
  bool dependent_launch = false;  // A kernel may start, and fetch weights, before the previous one ends.

  float* hints = nullptr;         // kHints of them, under dependent_launch: see hints.cuh.
  const float* hinted = nullptr;  // The logits that the last kernel copies there.

  Tuning tuning;  // For the op in hand.

  // Whether the last thing queued is one of our kernels, so that the next may overlap it.
  bool follows_kernel = false;
  cudaError_t error = cudaSuccess;  // The first failed launch.
};

// The virtual architecture (37, 90) of the code that the current device would run.
cudaError_t CompiledArchitecture(int* architecture);

// Turns `tiles` tiles from `first_tile` on, whose rows are at `rows` in file layout, into the device's.
void LaunchRepack(Queue& queue, const Matrix& matrix, int first_tile, int tiles, const uint8_t* rows);

// Likewise all of a matrix, from the CPU's layout.
void LaunchRepackPanels(Queue& queue, const Matrix& matrix, const std::byte* panels);

// `mailbox` is read only if the op has a barrier.
void LaunchMatVec(Queue& queue, const ProjectOp& op, const Step& step, const Mailbox& mailbox);
void LaunchMatVec(Queue& queue, const ExpertsUpOp& op, const Step& step);
void LaunchMatVec(Queue& queue, const ExpertsDownOp& op, const Step& step, const Mailbox& mailbox);

// The parts of products that the matvec does not take.

struct Routing {
  int rows = 0, experts = 0, used = 0;
  const ExpertChoice* choices = nullptr;
  ExpertChoice* made = nullptr;  // If set, the same: they are made here, from `logits`.
  const float* logits = nullptr;
  const float* expert_scales = nullptr;
  int batch_tokens = 0;  // If above 0, the pairs are sorted into `order`, in batches of up to so many.
  ExpertOrder order = {};

  static Routing Of(const ExpertsUpOp& op, int rows) {
    return {rows, op.gate.count, op.used, op.choices, op.choices, op.router_logits, op.expert_scales};
  }
};
void LaunchChoose(Queue& queue, const Routing& routing, OpTimes* times);

struct Preparation {
  struct Item {
    Input input;
    int rows = 0;
    int cols = 0;  // 0 if there is none.
    PreparedInput out;
  };
  Item items[2];
  bool halves = false;
  Routing routing;
  OpTimes* times = nullptr;
};
void LaunchInputs(Queue& queue, const Preparation& preparation);

struct TileProduct {
  static constexpr int kMaxFactors = ProjectOp::kMaxTargets;
  struct Factor {
    Matrix matrix;
    PreparedInput input;
    float* out = nullptr;
    const float* bias = nullptr;
    int pairs_per_input = 0;  // If above 0: out[pair] = matrix[its expert] * input[pair / pairs_per_input].
  };
  bool halves = false;
  int rows = 0;
  bool accumulate = false;
  OpTimes* times = nullptr;
  int used = 0;
  ExpertOrder order = {};  // In batches of up to TileTokens.
  Factor factors[kMaxFactors] = {};
  int count = 0;
  float* partials = nullptr;  // ProjectScratch's. With them, the columns of a single factor may be split.
};
int TileTokens(const Queue& queue, const TileProduct& product);
void LaunchTiles(Queue& queue, const TileProduct& product);

// `out` is row-major, and padded as the matrix is.
void LaunchExpand(Queue& queue, const Matrix& matrix, int first_row, int rows, bool halves, std::byte* out);

// Multiplies or divides each row by its divisor, and adds the bias. Both are optional.
struct RowAdjustment {
  const float* divisors = nullptr;
  bool divides = false;
  const float* bias = nullptr;
};
void LaunchAdjust(Queue& queue, const RowAdjustment& change, int rows, int width, float* out);
// Adds up the splits of a product of one factor.
void LaunchAddSplits(Queue& queue, const TileProduct& product, int splits);
void LaunchMix(Queue& queue, const ExpertsDownOp& op, const Step& step, const ExpertsDownScratch& scratch);

void LaunchCap(Queue& queue, const ProjectOp::Target& target, int rows, float cap);
void LaunchNorm(Queue& queue, const NormOp& op, const Step& step);
void LaunchAttention(Queue& queue, const AttentionOp& op, const Step& step);
void LaunchDelta(Queue& queue, const DeltaOp& op, const Step& step);
void LaunchCandidates(Queue& queue, const CandidatesOp& op, const Step& step);

void LaunchStamp(Queue& queue, uint64_t* time);

// Loading a kernel may wait for running ones, so those below are loaded before any die waits.
cudaError_t LoadExchangeKernels();
void LaunchAllReduce(Queue& queue, const AllReduceOp& op, const Step& step, const Mailbox& mailbox,
                     const BulkMailbox& bulk);
// These take only their limit on waiting from `mailbox`.
void LaunchSend(Queue& queue, const SendOp& op, int rows, const Mailbox& mailbox, const Ring& ring);
void LaunchReceive(Queue& queue, const ReceiveOp& op, int rows, const Mailbox& mailbox, const Ring& ring);

// For transports that move plain buffers.
void LaunchPack(Queue& queue, const Message& message, int rows, float* packed);
void LaunchUnpack(Queue& queue, const float* packed, const Message& message, int rows);
struct Parts {
  const float* of_rank[Mailbox::kMaxDies];
  int ranks;
};
void LaunchSum(Queue& queue, const Parts& parts, int floats, float* sum);

}  // namespace tandem::cuda
