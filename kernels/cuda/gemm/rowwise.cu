// Passes over a product's results: before and after cuBLAS, to add up splits, and to mix experts.
#include "kernels/cuda/device/stopwatch.cuh"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 256;

// A block per row. It leaves alone a row that it would not change.
__global__ void __launch_bounds__(kThreads) Adjust(RowAdjustment change, int width, float* out) {
  LetNextStart();
  AwaitPrevious();
  const float divisor = change.divisors != nullptr ? __ldcg(change.divisors + blockIdx.x) : 1;
  if (divisor == 1 && change.bias == nullptr) return;
  const float factor = change.divides ? Reciprocal(divisor) : divisor;
  out += static_cast<size_t>(blockIdx.x) * width;
#pragma unroll 4
  for (int i = static_cast<int>(threadIdx.x); i < width; i += kThreads)
    out[i] = fmaf(__ldcg(out + i), factor, change.bias != nullptr ? __ldg(change.bias + i) : 0);
}

// Here and below, x is the row and y a run of columns.
__global__ void __launch_bounds__(kThreads) AddSplits(TileProduct::Factor factor, bool accumulate,
                                                      const float* partials, int splits, OpTimes* times) {
  LetNextStart();
  const size_t width = factor.matrix.rows;
  const int col = factor.matrix.first_row + static_cast<int>(blockIdx.y * kThreads + threadIdx.x);
  const size_t at = blockIdx.x * width + col;
  AwaitPrevious();
  if (col >= min(factor.matrix.rows, factor.matrix.end_row)) return;
  const float addend = accumulate ? __ldcg(factor.out + at) : 0;
  float sum = factor.bias != nullptr ? factor.bias[col] : 0;
  float terms[ProjectScratch::kMaxSplits];
#pragma unroll
  for (int i = 0; i < ProjectScratch::kMaxSplits; ++i)
    terms[i] = i < splits ? __ldcg(partials + i * gridDim.x * width + at) : 0;
#pragma unroll
  for (const float term : terms) sum += term;
  factor.out[at] = addend + sum;
  NoteEnd(times);
}

__global__ void __launch_bounds__(kThreads)
    Mix(ExpertsDownOp op, const float* routed, const float* shared, OpTimes* times) {
  LetNextStart();
  AwaitPrevious();
  const size_t row = blockIdx.x;
  const int width = op.down.rows;
  const int col = op.down.first_row + static_cast<int>(blockIdx.y * kThreads + threadIdx.x);
  if (col >= min(width, op.down.end_row)) return;
  const float addend = op.accumulate ? __ldcg(op.out + row * width + col) : 0;
  const bool has_shared = op.shared_down.cols > 0;
  const float shared_logit = has_shared ? __ldcg(op.shared_logit + row) : 0;
  const float shared_value = has_shared ? __ldcg(shared + row * width + col) : 0;
  const int used = op.down.cols > 0 ? op.used : 0;
  constexpr int kAtOnce = 8;
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < used; first += kAtOnce) {
    float weights[kAtOnce] = {};
    float values[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= used) continue;
      const size_t pair = row * used + first + i;
      weights[i] = __ldca(&op.choices[pair].weight);
      values[i] = __ldcg(routed + pair * width + col);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (op.bias == nullptr || first + i >= used) break;
      const int expert = __ldca(&op.choices[row * used + first + i].expert);
      values[i] += ExpertsBias(op.bias, op.down.count, width, expert, col);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sum = fmaf(weights[i], values[i], sum);
  }
  op.out[row * width + col] = addend + fmaf(Sigmoid(shared_logit), shared_value, sum);
  NoteEnd(times);
}

}  // namespace

void LaunchAdjust(Queue& queue, const RowAdjustment& change, int rows, int width, float* out) {
  Launch(queue, Adjust, {rows, kThreads}, change, width, out);
}

void LaunchAddSplits(Queue& queue, const TileProduct& product, int splits) {
  const TileProduct::Factor& factor = product.factors[0];
  if (factor.matrix.rows_in_range() == 0) return;
  Launch(queue, AddSplits, {dim3(product.rows, CeilDiv(factor.matrix.rows_in_range(), kThreads)), kThreads},
         factor, product.accumulate, product.partials, splits, product.times);
}

void LaunchMix(Queue& queue, const ExpertsDownOp& op, const Step& step, const ExpertsDownScratch& scratch) {
  if (op.down.rows_in_range() == 0) return;
  Launch(queue, Mix, {dim3(step.rows, CeilDiv(op.down.rows_in_range(), kThreads)), kThreads}, op,
         scratch.routed, scratch.shared, step.times);
}

}  // namespace tandem::cuda
