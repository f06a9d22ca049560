// The decode kernel's hot loops: a warp multiplies slabs of weights by inputs that lie in shared memory.
#pragma once

#include "kernels/cuda/formats.cuh"
#include "kernels/cuda/matvec_job.h"

namespace tandem::cuda::matvec {

// A slab to multiply; four rows of one, for float types.
struct alignas(16) Item {
  const std::byte* weights;
  int staged_bytes;  // Where its inputs are.
  int row_pitch;     // Bytes; for float types.
};

// What is multiplied between two barriers. Item i belongs to warp i % warps, and leaves its sums at
// [i][input][kSlabRows].
struct Work {
  const Item* items;
  int count;
  // [slab][input][kSlabPitch]. The padding after a lane's 64 columns holds the sum of each 16 of them.
  const float* staged;
  const uint32_t* table;
  float* sums;
};

// A thread's place in its block. Read afresh for each phase of the kernel, so that the compiler cannot keep
// all that follows from it in registers through the hot loops.
struct Seat {
  int thread, lane, warp;
  TANDEM_DEVICE Seat() {
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    lane = thread & (kWarp - 1);
    warp = thread >> 5;
  }
};

// Tells the compiler that all lanes have this value. A loop that it knows to be uniform can keep addresses in
// the warp's own registers, which saves an addition per look-up in a table. Kepler has none.
TANDEM_DEVICE int Uniform(int value) {
#if __CUDA_ARCH__ >= 750
  return __shfl_sync(kAllLanes, value, 0);
#else
  return value;
#endif
}

// The lane whose part of a slab this thread takes. Neighbours take the same columns, since shared memory
// serves a 16-byte read twice as fast when pairs of lanes ask for one address.
TANDEM_DEVICE int SlabLane(int lane) { return (lane & 24) + (lane & 1) * 4 + (lane >> 1 & 3); }

TANDEM_DEVICE const float* Skip(const float* floats, int bytes) {
  return reinterpret_cast<const float*>(reinterpret_cast<const std::byte*>(floats) + bytes);
}

// One AND per weight, and one multiply-add per weight and input. `x` is the lane's first column. Stores
// each input's sum for one of the lane's rows, short of Team::result_factor.
template <int kInputs, typename Format>
TANDEM_DEVICE void MultiplySlab(const Format& weights, uint32_t own_unit, const float* x, float* sums) {
  using Side = typename Format::Side;
  static_assert(Format::kZero == 0 || !Side::kHasMin, "the staged sums serve one or the other");
  const Scales scales = Side::Decode(weights.side);
  float totals[kInputs][2] = {};
  float minima[kInputs][2] = {};
#pragma unroll
  for (int sub = 0; sub < kLaneCols / Side::kSubCols; ++sub) {
    float x_sums[kInputs];
    float dots[kInputs][2];
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const float4 four = *reinterpret_cast<const float4*>(x + input * kSlabPitch + kLaneCols);
      const float sixteens[4] = {four.x, four.y, four.z, four.w};
      x_sums[input] =
          Side::kSubCols == 16 ? sixteens[sub] : sixteens[sub % 2 * 2] + sixteens[sub % 2 * 2 + 1];
      dots[input][0] = dots[input][1] = Format::kZero != 0 ? x_sums[input] : 0;
    }
#pragma unroll
    for (int col = sub * Side::kSubCols; col < (sub + 1) * Side::kSubCols; col += 4) {
      const float4 codes[2] = {weights.Codes(0, col), weights.Codes(1, col)};
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        const float4 four = *reinterpret_cast<const float4*>(x + input * kSlabPitch + col);
#pragma unroll
        for (int row = 0; row < 2; ++row) dots[input][row] = Dot(codes[row], four, dots[input][row]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kInputs; ++i) {
      const int input = i / 2;
      const int row = i % 2;
      totals[input][row] = fmaf(scales.inner[row][sub], dots[input][row], totals[input][row]);
      if constexpr (Side::kHasMin)
        minima[input][row] = fmaf(scales.inner_min[row][sub], x_sums[input], minima[input][row]);
    }
  }
#pragma unroll
  for (int input = 0; input < kInputs; ++input) {
#pragma unroll
    for (int row = 0; row < 2 && !Side::kLoadsOneUnit; ++row) {
      float& total = totals[input][row];
      total *= scales.outer[row];
      if constexpr (Side::kHasMin) total = fmaf(-scales.outer_min[row], minima[input][row], total);
    }
    const float sum = SumEach<4, 2>(totals[input]);  // Two lanes store the same value.
    sums[input * kSlabRows] = Side::kLoadsOneUnit ? sum * HalfBits(own_unit) : sum;
  }
}

// Tells tools/checks, which counts the instructions per weight on a K80, whose loop this is.
template <int kInputs, DType kType>
TANDEM_DEVICE void MarkLoop() {
#if __CUDA_ARCH__ < 500
  asm volatile("pmevent.mask %0;" ::"n"(kInputs << 8 | static_cast<int>(kType)));
#endif
}

// Where a multiprocessor holds few warps, a warp's first load is under way while the block finishes staging.
// Elsewhere that is not worth two instructions in the loop.
#if __CUDA_ARCH__ >= 700
constexpr bool kLoadsBeforeBarrier = true;
#else
constexpr bool kLoadsBeforeBarrier = false;
#endif

// As __syncthreads, but warps may reach it in different places, and the compiler does not copy a loop to
// get rid of the condition.
TANDEM_DEVICE void AwaitStaging(int wanted) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p bar.sync 1; }" ::"r"(wanted) : "memory");
}

// All of a block's threads call these, which hold the barrier that ends staging.
template <int kInputs, typename Type>
TANDEM_DEVICE void MultiplyItems(Tag<Packed<Type>> /*format*/, const Work& work) {
  const Seat seat;
  const int lane = SlabLane(seat.lane);
  const int warp = Uniform(seat.warp);
  const Item* next = work.items + warp;
  const Item* const end = work.items + work.count;
  const float* x = work.staged + lane % 4 * kLanePitch;
  const int own_row = lane % 4 / 2;
  float* sums = work.sums + warp * kInputs * kSlabRows + lane / 4 + own_row * 8;
  if (!kLoadsBeforeBarrier || next >= end) AwaitStaging(1);
  if (next >= end) return;
  int is_first = 1;
#pragma unroll 1
  do {
    const uint4 item = *reinterpret_cast<const uint4*>(next);
    const auto* address = reinterpret_cast<const std::byte*>(uint64_t{item.y} << 32 | item.x);
    Packed<Type> weights;
    weights.table = work.table;
    weights.Load(address, lane);
    uint32_t own_unit = 0;
    if constexpr (Type::Side::kLoadsOneUnit)
      own_unit = reinterpret_cast<const Slab<Type>*>(address)->side.LoadUnit(lane, own_row);
    if (kLoadsBeforeBarrier) AwaitStaging(is_first);
    is_first = 0;
    MarkLoop<kInputs, Type::kType>();
    MultiplySlab<kInputs>(weights, own_unit, Skip(x, static_cast<int>(item.z)), sums);
    next += WarpCount();
    sums += WarpCount() * kInputs * kSlabRows;
  } while (next < end);
}

template <int kInputs, typename Type>
TANDEM_DEVICE void MultiplyItems(Tag<Plain<Type>> /*format*/, const Work& work) {
  const Seat seat;
  const int lane = seat.lane;
  typename Type::Four weights[kPlainRows][2] = {};
  const auto load = [&](const Item& item) {
#pragma unroll
    for (int row = 0; row < kPlainRows; ++row) {
      const auto* fours = reinterpret_cast<const typename Type::Four*>(item.weights + row * item.row_pitch);
      weights[row][0] = __ldcs(fours + lane);
      weights[row][1] = __ldcs(fours + kWarp + lane);
    }
  };
  if (seat.warp < work.count) load(work.items[seat.warp]);
  __syncthreads();
#pragma unroll 1
  for (int i = seat.warp; i < work.count; i += WarpCount()) {
#pragma unroll 1
    for (int input = 0; input < kInputs; ++input) {
      const float* x = Skip(work.staged, work.items[i].staged_bytes) + input * kSlabPitch;
      const float4 low = *reinterpret_cast<const float4*>(x + Padded(4 * lane));
      const float4 high = *reinterpret_cast<const float4*>(x + Padded(4 * (kWarp + lane)));
      float dots[kPlainRows];
#pragma unroll
      for (int row = 0; row < kPlainRows; ++row)
        dots[row] = Dot(Type::Widen(weights[row][1]), high, Dot(Type::Widen(weights[row][0]), low));
      work.sums[(i * kInputs + input) * kSlabRows + lane / (kWarp / kPlainRows)] = SumEach<kWarp>(dots);
    }
    if (i + WarpCount() < work.count) load(work.items[i + WarpCount()]);
  }
}

}  // namespace tandem::cuda::matvec
