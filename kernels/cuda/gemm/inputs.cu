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

// The product starts only now, on an idle die, or its blocks would crowd into the multiprocessors that come
// free first.
TANDEM_DEVICE void Begin(const Job& job) {
  AwaitPrevious();
  LetNextStart();
  NoteBegin(job.times);
}

// A lane's four columns of each half of a slab, without kRmsNorm's division.
struct SlabValues {
  float4 halves[2];
  float4 factors[2];

  // Zeros past the row's end.
  template <bool kAligned>
  static TANDEM_DEVICE SlabValues Load(const Input& input, size_t row, int slab, int cols) {
    const float* factors = input.kind == Input::kRmsNorm ? input.weight : input.gate + row * cols;
    const int factor_cols = input.kind == Input::kPlain ? 0 : cols;
    const auto load = [&](const float* from, int half, int end) {
      const int col = slab * kSlabCols + half * kSlabCols / 2 + 4 * LaneId();
      return kAligned ? LoadAligned(from, col, end) : LoadSingly(from, col, end);
    };
    return {{load(input.x + row * cols, 0, cols), load(input.x + row * cols, 1, cols)},
            {load(factors, 0, factor_cols), load(factors, 1, factor_cols)}};
  }

  // A whole warp calls the rest. This returns the lane's sum of squares.
  TANDEM_DEVICE float Apply(const Input& input, float4 head_weight) {
    float squares[2] = {Dot(halves[0], halves[0]), Dot(halves[1], halves[1])};
    const float own = squares[0] + squares[1];
    SumOverHeads(input.kind, input, squares);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      halves[half] = ApplyInput(input.kind, input, halves[half], factors[half], head_weight, squares[half]);
    return own;
  }

  TANDEM_DEVICE float Largest() const { return fmaxf(cuda::Largest(halves[0]), cuda::Largest(halves[1])); }

  template <bool kHalves>
  TANDEM_DEVICE void Store(void* values, size_t slab, float scale) const {
    if constexpr (kHalves) {
      const Eight eight = Eight::Swapped(halves, LaneId(), 1);
      static_cast<uint4*>(values)[slab * kWarp + EightAt(LaneId() / 2 * 8 + LaneId() % 2 * (kSlabCols / 2))] =
          PackEight(eight.low * scale, eight.high * scale);
    } else {
      float4* out = static_cast<float4*>(values) + slab * 2 * kWarp + LaneId();
      out[0] = halves[0] * scale;
      out[kWarp] = halves[1] * scale;
    }
  }
};

// A row's scale depends on all of it. So a warp keeps its first slabs, and works any others out twice.
template <bool kHalves, bool kAligned>
TANDEM_DEVICE void PrepareRows(const Job& job, const Part& part) {
  constexpr int kKept = 2;
  __shared__ float2 shares[kWarps];
  const Input input = part.item.input;
  const PreparedInput out = part.item.out;
  const int rows = part.item.rows;
  const int cols = part.item.cols;
  const int sharers = 1 << part.warp_shift;
  const int own_row =
      ((static_cast<int>(blockIdx.x) - part.first_block) * kWarps + WarpId()) >> part.warp_shift;
  const size_t row = min(own_row, rows - 1);
  const int first = WarpId() & (sharers - 1);
  const int slabs = CeilDiv(cols, kSlabCols);
  const float4 head_weight = HeadWeight(input.kind, input, 4 * LaneId());
  const auto load = [&](int slab) { return SlabValues::Load<kAligned>(input, row, slab, cols); };
  Begin(job);
  float squares = 0;
  float largest = 0;
  SlabValues kept[kKept];
#pragma unroll
  for (int i = 0; i < kKept; ++i) kept[i] = load(first + i * sharers);
#pragma unroll
  for (SlabValues& values : kept) {
    squares += values.Apply(input, head_weight);
    largest = fmaxf(largest, values.Largest());
  }
#pragma unroll 1
  for (int slab = first + kKept * sharers; slab < slabs && (kHalves || input.kind == Input::kRmsNorm);
       slab += sharers) {
    SlabValues values = load(slab);
    squares += values.Apply(input, head_weight);
    largest = fmaxf(largest, values.Largest());
  }
  shares[WarpId()] = {WarpSum(squares), WarpLargest(largest)};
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
    if (const int slab = first + i * sharers; slab < slabs)
      kept[i].Store<kHalves>(out.values, row * slabs + slab, scale);
  }
#pragma unroll 1
  for (int slab = first + kKept * sharers; slab < slabs; slab += sharers) {
    SlabValues values = load(slab);
    values.Apply(input, head_weight);
    values.Store<kHalves>(out.values, row * slabs + slab, scale);
  }
}

template <bool kHalves>
__global__ void __launch_bounds__(kThreads, 2) PrepareInputs(const Job job) {
  const int block = static_cast<int>(blockIdx.x);
  if (block >= job.parts[0].first_block) {
    const Part& part = job.parts[block >= job.parts[1].first_block ? 1 : 0];
    part.item.cols % 4 == 0 ? PrepareRows<kHalves, true>(job, part) : PrepareRows<kHalves, false>(job, part);
    return;
  }
  Begin(job);
#pragma unroll 1
  for (int row = WarpId(); job.routing.made != nullptr && row < job.routing.rows; row += kWarps)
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
  if (job.routing.made != nullptr && (!sorts || job.routing.rows > kMaxBatchRows)) {
    LaunchChoose(queue, job.routing, job.times);
    job.routing.made = nullptr;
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
  if (blocks > 0)
    Launch(queue, preparation.halves ? PrepareInputs<true> : PrepareInputs<false>, {blocks, kThreads}, job);
}

}  // namespace tandem::cuda
