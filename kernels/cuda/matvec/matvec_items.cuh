// The hot loops of the matvec (matvec.cuh): the warps take a list of slabs in turn.
#pragma once

#include "kernels/cuda/matvec/slab_product.cuh"

namespace tandem::cuda::matvec {

// A slab to multiply; four rows of one, for float types.
struct alignas(16) Item {
  const std::byte* weights;
  int staged_bytes;  // Where its input is.
  int row_pitch;     // Bytes; for float types.
};

// What is multiplied between two barriers. Item i belongs to warp i % warps, and leaves its sums at
// [i][kSlabRows][row of the group].
struct Work {
  const Item* items;
  int count;
  const float* staged;
  const uint32_t* table;
  float* sums;
  bool loads_first;  // The warp has yet to pass the barrier that ends staging.
};

// As __syncthreads, but warps may reach it in different places, and the compiler does not copy a loop to
// get rid of the condition.
TANDEM_DEVICE void AwaitStaging(int wanted) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p bar.sync 1; }" ::"r"(wanted) : "memory");
}

// These are for a warp that has an item.
template <int kGroup, bool kHalves, typename Type>
TANDEM_DEVICE void MultiplyItems(Tag<Packed<Type>> /*format*/, const Work& work) {
  using Inputs = InputsOf<Type::kType, kGroup, kHalves>;
  const Seat seat;
  HeldSlab<Packed<Type>> slab(Inputs::Lane(seat.lane), work.table);
  const int warp = Uniform(seat.warp);
  const Item* next = work.items + warp;
  const Item* const end = work.items + work.count;
  const Inputs x = Inputs::Of(work.staged, slab.lane);
  float* sums = work.sums + (warp * kSlabRows + slab.row()) * kGroup;
  [[maybe_unused]] int must_wait = work.loads_first ? 1 : 0;
#pragma unroll 1
  do {
    const uint4 item = *reinterpret_cast<const uint4*>(next);
    slab.Load(reinterpret_cast<const std::byte*>(uint64_t{item.y} << 32 | item.x), 0);
#if __CUDA_ARCH__ >= 900
    AwaitStaging(must_wait);
    must_wait = 0;
#endif
    MarkLoop<kGroup, Type::kType>();
    slab.Multiply(x.At(static_cast<int>(item.z)), [&](int input, float sum) { sums[input] = sum; });
    next += WarpCount();
    sums += WarpCount() * kGroup * kSlabRows;
  } while (next < end);
}

template <int kGroup, bool kHalves, typename Type>
TANDEM_DEVICE void MultiplyItems(Tag<Plain<Type>> /*format*/, const Work& work) {
  const Seat seat;
  HeldSlab<Plain<Type>> slab(seat.lane, work.table);
  const auto load = [&](int i) {
    if (i < work.count) slab.Load(work.items[i].weights, work.items[i].row_pitch);
  };
  load(seat.warp);
  if (kCanOverlap) AwaitStaging(work.loads_first ? 1 : 0);
#pragma unroll 1
  for (int i = seat.warp; i < work.count; i += WarpCount()) {
    slab.template Multiply<kGroup>(
        Skip(work.staged + slab.first_col(), work.items[i].staged_bytes),
        [&](int input, float sum) { work.sums[(i * kSlabRows + slab.row()) * kGroup + input] = sum; });
    load(i + WarpCount());
  }
}

}  // namespace tandem::cuda::matvec
