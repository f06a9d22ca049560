// Small steps that few families have, and that are therefore not folded into a product. A block takes a row.
#include "kernels/cuda/device/stopwatch.cuh"
#include "kernels/cuda/matvec/input.cuh"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 1024;

TANDEM_DEVICE int FirstColumn() { return static_cast<int>(threadIdx.x); }

__global__ void __launch_bounds__(kThreads) Norm(NormOp op, OpTimes* times) {
  __shared__ float warps[kThreads / kWarp];
  LetNextStart();
  AwaitPrevious();
  NoteBegin(times);
  const size_t row = blockIdx.x;
  const float* x = op.x + row * op.width;
  float squares = 0;
#pragma unroll 4
  for (int col = FirstColumn(); col < op.width; col += kThreads) squares = fmaf(x[col], x[col], squares);
  warps[WarpId()] = WarpSum(squares);
  __syncthreads();
  const float norm = RmsScale(WarpSum(warps[LaneId()]), op.width, op.eps);
  const float scale = op.scale != nullptr ? *op.scale : 1;
  for (int col = FirstColumn(); col < op.width; col += kThreads) {
    const float addend = op.addend != nullptr ? op.addend[row * op.addend_pitch + col] : 0;
    op.out[row * op.width + col] = scale * fmaf(op.weight[col] * norm, x[col], addend);
  }
  NoteEnd(times);
}

// y is a run of columns.
__global__ void __launch_bounds__(kThreads) Cap(ProjectOp::Target target, float cap) {
  LetNextStart();
  AwaitPrevious();
  const int col = static_cast<int>(blockIdx.y) * kThreads + FirstColumn();
  float& y = target.out[static_cast<size_t>(blockIdx.x) * target.matrix.rows + target.matrix.first_row + col];
  if (col < target.matrix.rows_in_range()) y = cap * tanhf(y / cap);
}

// A failed exchange leaves anything.
TANDEM_DEVICE const float* BiasOf(const float* biases, const Matrix& matrix, const ExpertChoice& choice) {
  return biases + min(static_cast<uint32_t>(choice.expert), matrix.count - 1U) * matrix.rows;
}

// Here the row is a pair.
__global__ void __launch_bounds__(kThreads) AddUpBiases(ExpertsUpOp op) {
  LetNextStart();
  AwaitPrevious();
  const size_t at = static_cast<size_t>(blockIdx.x) * op.gate.rows;
  const ExpertChoice choice = op.choices[blockIdx.x];
  for (int col = op.gate.first_row + FirstColumn(); col < min(op.gate.rows, op.gate.end_row);
       col += kThreads) {
    if (op.gate_bias != nullptr) op.gate_out[at + col] += BiasOf(op.gate_bias, op.gate, choice)[col];
    if (op.up_bias != nullptr) op.up_out[at + col] += BiasOf(op.up_bias, op.up, choice)[col];
  }
}

__global__ void __launch_bounds__(kThreads) AddDownBiases(ExpertsDownOp op) {
  LetNextStart();
  AwaitPrevious();
  float* out = op.out + static_cast<size_t>(blockIdx.x) * op.down.rows;
  const ExpertChoice* choices = op.choices + blockIdx.x * op.used;
  for (int col = op.down.first_row + FirstColumn(); col < min(op.down.rows, op.down.end_row);
       col += kThreads) {
    float sum = op.accumulate ? out[col] : 0;
    for (int slot = 0; slot < op.used; ++slot)
      sum = fmaf(choices[slot].weight, BiasOf(op.bias, op.down, choices[slot])[col], sum);
    out[col] = sum;
  }
}

}  // namespace

void LaunchNorm(Queue& queue, const NormOp& op, const Step& step) {
  Launch(queue, Norm, {step.rows, kThreads}, op, step.times);
}

void LaunchCap(Queue& queue, const ProjectOp::Target& target, int rows, float cap) {
  if (const int cols = target.matrix.rows_in_range(); cols > 0)
    Launch(queue, Cap, {dim3(rows, CeilDiv(cols, kThreads)), kThreads}, target, cap);
}

void LaunchBiases(Queue& queue, const ExpertsUpOp& op, int rows) {
  Launch(queue, AddUpBiases, {rows * op.used, kThreads}, op);
}

void LaunchBiases(Queue& queue, const ExpertsDownOp& op, int rows) {
  Launch(queue, AddDownBiases, {rows, kThreads}, op);
}

}  // namespace tandem::cuda
