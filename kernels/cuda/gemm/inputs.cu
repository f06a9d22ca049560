// What comes before a product of several rows: its inputs, and the routing of its experts.
#include <algorithm>

#include "kernels/cuda/device/stopwatch.cuh"
#include "kernels/cuda/formats/halves.cuh"
#include "kernels/cuda/gemm/routing.cuh"
#include "kernels/cuda/matvec/input.cuh"

namespace tandem::cuda {
namespace {

constexpr int kThreads = kRoutingThreads;
constexpr int kWarps = kThreads / kWarp;

// An input, for the blocks from `first_block` on.
struct Part {
  Preparation::Item item;
  int first_block;
  int warp_shift;  // The logarithm of the number of warps that share a row.
};

struct Job {
  Part parts[2];
  Routing routing;  // For the blocks before the first part's.
  bool quickly;
  OpTimes* times;
};

// A lane's four columns of each half of a slab, without kRmsNorm's division.
struct SlabValues {
  float4 halves[2];

  // A whole warp calls these.
  static TANDEM_DEVICE SlabValues Of(const Input& input, size_t row, int slab, int cols, float& squares) {
    const float* factors = input.kind == Input::kRmsNorm ? input.weight : input.gate + row * cols;
    const int col = slab * kSlabCols + 4 * LaneId();
    float4 x[2];
    float4 factor[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      x[half] = LoadFour(input.x + row * cols, col + half * kSlabCols / 2, cols);
      if (input.kind != Input::kPlain) factor[half] = LoadFour(factors, col + half * kSlabCols / 2, cols);
    }
    const float4 head_weight = HeadWeight(input.kind, input, col);
    float own[2] = {Dot(x[0], x[0]), Dot(x[1], x[1])};
    squares += own[0] + own[1];
    SumOverHeads(input.kind, input, own);
    return {{ApplyInput(input.kind, input, x[0], factor[0], head_weight, own[0]),
             ApplyInput(input.kind, input, x[1], factor[1], head_weight, own[1])}};
  }

  TANDEM_DEVICE float Largest() const {
    const auto of = [](float4 v) { return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))); };
    return fmaxf(of(halves[0]), of(halves[1]));
  }

  template <bool kHalves>
  TANDEM_DEVICE void Store(void* values, size_t slab, float scale) const {
    if constexpr (kHalves) {
      // Of two neighbours, the first takes their eight columns of the first half.
      const bool second = LaneId() % 2 != 0;
      const float4 kept = (second ? halves[1] : halves[0]) * scale;
      const float4 given = (second ? halves[0] : halves[1]) * scale;
      const auto swap = [](float value) { return __shfl_xor_sync(kAllLanes, value, 1); };
      const float4 taken = {swap(given.x), swap(given.y), swap(given.z), swap(given.w)};
      static_cast<uint4*>(values)[slab * kWarp + EightAt(LaneId() / 2 * 8 + (second ? kSlabCols / 2 : 0))] =
          PackEight(second ? taken : kept, second ? kept : taken);
    } else {
      float4* out = static_cast<float4*>(values) + slab * 2 * kWarp + LaneId();
      out[0] = halves[0] * scale;
      out[kWarp] = halves[1] * scale;
    }
  }
};

// A row's scale depends on all of it. So a warp keeps its first slabs, and works any others out twice.
template <bool kHalves>
TANDEM_DEVICE void PrepareRows(const Part& part) {
  constexpr int kKept = 2;
  __shared__ float2 shares[kWarps];
  const auto& [input, rows, cols, out] = part.item;
  const int sharers = 1 << part.warp_shift;
  const int own_row = ((static_cast<int>(blockIdx.x) - part.first_block) * kWarps + WarpId()) >> part.warp_shift;
  const size_t row = min(own_row, rows - 1);
  const int first = WarpId() & (sharers - 1);
  const int slabs = CeilDiv(cols, kSlabCols);
  float squares = 0;
  float largest = 0;
  SlabValues kept[kKept];
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    kept[i] = first + i * sharers < slabs ? SlabValues::Of(input, row, first + i * sharers, cols, squares) : SlabValues{};
    largest = fmaxf(largest, kept[i].Largest());
  }
#pragma unroll 1
  for (int slab = first + kKept * sharers; slab < slabs && (kHalves || input.kind == Input::kRmsNorm); slab += sharers)
    largest = fmaxf(largest, SlabValues::Of(input, row, slab, cols, squares).Largest());
  shares[WarpId()] = {WarpSum(squares), __uint_as_float(WarpMax(__float_as_uint(largest)))};
  __syncthreads();
  if (own_row >= rows) return;
  squares = 0;
#pragma unroll
  for (int i = 0; i < kWarps; ++i) {
    if (i >= sharers) break;
    squares += shares[WarpId() - first + i].x;
    largest = fmaxf(largest, shares[WarpId() - first + i].y);
  }
  float scale = input.kind == Input::kRmsNorm ? RmsScale(squares, cols, input.eps) : 1;
  if constexpr (kHalves) {
    const float divisor = HalfDivisor(largest * scale);
    if (first == 0 && LaneId() == 0) out.divisors[row] = divisor;
    scale *= Reciprocal(divisor);
  }
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    if (const int slab = first + i * sharers; slab < slabs) kept[i].Store<kHalves>(out.values, row * slabs + slab, scale);
  }
#pragma unroll 1
  for (int slab = first + kKept * sharers; slab < slabs; slab += sharers)
    SlabValues::Of(input, row, slab, cols, squares).Store<kHalves>(out.values, row * slabs + slab, scale);
}

template <bool kHalves>
__global__ void __launch_bounds__(kThreads) PrepareInputs(const Job job) {
  LetNextStart();
  AwaitPrevious();
  NoteBegin(job.times);
  const int block = static_cast<int>(blockIdx.x);
  if (block >= job.parts[0].first_block)
    return PrepareRows<kHalves>(job.parts[block >= job.parts[1].first_block ? 1 : 0]);
#pragma unroll 1
  for (int row = WarpId(); job.routing.logits != nullptr && row < job.routing.rows; row += kWarps)
    ChooseForRow(job.routing, row, job.quickly);
  SortPairs(job.routing);
}

// A warp per row.
__global__ void __launch_bounds__(kThreads) Choose(Routing routing, bool quickly, OpTimes* times) {
  LetNextStart();
  AwaitPrevious();
  NoteBegin(times);
  const int row = static_cast<int>(blockIdx.x) * kWarps + WarpId();
  if (row < routing.rows) ChooseForRow(routing, row, quickly);
}

}  // namespace

void LaunchChoose(Queue& queue, const Routing& routing, OpTimes* times) {
  Launch(queue, Choose, {CeilDiv(routing.rows, kWarps), kThreads}, routing, queue.dependent_launch, times);
}

void LaunchInputs(Queue& queue, const Preparation& preparation) {
  Job job = {{}, preparation.routing, queue.dependent_launch, preparation.times};
  const bool sorts = job.routing.batch_tokens > 0;
  // The block that sorts can choose for a few rows too.
  if (job.routing.logits != nullptr && (!sorts || job.routing.rows > kMaxBatchRows)) {
    LaunchChoose(queue, job.routing, job.times);
    job.routing.logits = nullptr;
    job.times = nullptr;
  }
  int blocks = sorts ? 1 : 0;
  for (int i = 0; i < 2; ++i) {
    Part& part = job.parts[i] = {preparation.items[i], blocks, 0};
    if (part.item.cols == 0) continue;
    // Many rows fill the die with two slabs for each warp.
    const int slabs = CeilDiv(CeilDiv(part.item.cols, kSlabCols), part.item.rows > 8 * queue.sms ? 2 : 1);
    while (1 << part.warp_shift < std::min(slabs, kWarps)) ++part.warp_shift;
    blocks += CeilDiv(part.item.rows << part.warp_shift, kWarps);
  }
  if (blocks > 0) Launch(queue, preparation.halves ? PrepareInputs<true> : PrepareInputs<false>, {blocks, kThreads}, job);
}

}  // namespace tandem::cuda
