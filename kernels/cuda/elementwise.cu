// Small steps that few families have, and that are therefore not folded into a product. A block takes a row.
#include "kernels/cuda/device/stopwatch.cuh"
#include "kernels/cuda/matvec/input.cuh"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 1024;

TANDEM_DEVICE int FirstColumn() { return static_cast<int>(threadIdx.x); }

// A thread holds its first columns in registers, so that all their loads are under way together.
__global__ void __launch_bounds__(kThreads) Norm(NormOp op, OpTimes* times) {
  constexpr int kHeld = 6;
  __shared__ float warps[kThreads / kWarp];
  LetNextStart();
  const size_t row = blockIdx.x;
  const float* x = op.x + row * op.width;
  float* out = op.out + row * op.width;
  const auto column = [](int i) { return i * kThreads + FirstColumn(); };
  const auto load = [&](const float* from, int i) {
    return column(i) < op.width ? __ldcg(from + column(i)) : 0;
  };
  const auto addend = [&](int i) {
    return op.addend != nullptr ? load(op.addend + row * op.addend_pitch, i) : 0;
  };
  float weights[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) weights[i] = load(op.weight, i);
  const float scale = op.scale != nullptr ? __ldg(op.scale) : 1;
  AwaitPrevious();
  NoteBegin(times);
  float inputs[kHeld];
  float addends[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    inputs[i] = load(x, i);
    addends[i] = addend(i);
  }
  float squares = 0;
#pragma unroll
  for (const float input : inputs) squares = fmaf(input, input, squares);
#pragma unroll 1
  for (int i = kHeld; column(i) < op.width; ++i) {
    const float input = load(x, i);
    squares = fmaf(input, input, squares);
  }
  warps[WarpId()] = WarpSum(squares);
  __syncthreads();
  const float norm = RmsScale(WarpSum(warps[LaneId()]), op.width, op.eps);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (column(i) < op.width) out[column(i)] = scale * fmaf(weights[i] * norm, inputs[i], addends[i]);
  }
#pragma unroll 1
  for (int i = kHeld; column(i) < op.width; ++i)
    out[column(i)] = scale * fmaf(load(op.weight, i) * norm, load(x, i), addend(i));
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

}  // namespace

void LaunchNorm(Queue& queue, const NormOp& op, const Step& step) {
  Launch(queue, Norm, {step.rows, kThreads}, op, step.times);
}

void LaunchCap(Queue& queue, const ProjectOp::Target& target, int rows, float cap) {
  if (const int cols = target.matrix.rows_in_range(); cols > 0)
    Launch(queue, Cap, {dim3(rows, CeilDiv(cols, kThreads)), kThreads}, target, cap);
}

}  // namespace tandem::cuda
