// Tensor cores, which multiply halves and add in float32, and the instructions that feed them.
//
// They exist from Turing on. For older cards these compile to nothing, and Arithmetic never offers them.
// Below, a lane is 4g + t, and a word holds two halves.
#pragma once

#include "kernels/cuda/device/device.cuh"

namespace tandem::cuda {

#if __CUDA_ARCH__ >= 750
constexpr bool kHasTensorCores = true;
#else
constexpr bool kHasTensorCores = false;
#endif

// Volta has the arithmetic on halves below, and tensor cores of another shape, which cuBLAS uses.
#if __CUDA_ARCH__ >= 700
constexpr bool kHasHalves = true;
#else
constexpr bool kHasHalves = false;
#endif

// Adds a (16 x 16) times b (16 x 8) to `sums`.
//   a:    row g in x and z, row g + 8 in y and w; columns 2t and 2t + 1 in x and y, 8 more in z and w.
//   b:    column g; rows 2t and 2t + 1 in x, 8 more in y.
//   sums: columns 2t and 2t + 1 of row g, then of row g + 8.
TANDEM_DEVICE void MultiplyHalves([[maybe_unused]] float (&sums)[4], [[maybe_unused]] uint4 a,
                                  [[maybe_unused]] uint2 b) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#elif __CUDA_ARCH__ >= 750
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
      : "+&f"(sums[0]), "+&f"(sums[1]), "+&f"(sums[2]), "+&f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#endif
}

// Four matrices of 8 x 8 from shared memory. Lane 8m + r names row r of matrix m, and every lane gets columns
// 2t and 2t + 1 of row g of each.
template <bool kTransposed>
TANDEM_DEVICE uint4 LoadMatrices([[maybe_unused]] const void* row) {
  uint4 four = {};
#if __CUDA_ARCH__ >= 750
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w)
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w)
                 : "r"(address));
  }
#endif
  return four;
}

// Rows of halves in shared memory, of kRowChunks times 16 bytes. Eight rows have a chunk in different banks.
template <int kRowChunks>
struct Swizzled {
  static TANDEM_DEVICE int At(int row, int chunk) { return row * kRowChunks + (chunk ^ row % 8); }

  // The 16 rows from `first_row` on, a multiple of eight, by the 16 columns of `step`: as two of a product's
  // b, one for each eight rows or, if transposed, for each eight columns.
  template <bool kTransposed>
  static TANDEM_DEVICE uint4 Load(const uint4* rows, int first_row, int step) {
    const int own = kTransposed ? At(LaneId() % 16, LaneId() / 16)
                                : At(LaneId() % 8 + LaneId() / 16 * 8, LaneId() / 8 % 2);
    return LoadMatrices<kTransposed>(rows + (own ^ 2 * step % 8) + (first_row * kRowChunks + step / 4 * 8));
  }
};

// A matrix of 8 x 8, transposed.
TANDEM_DEVICE uint32_t Transposed(uint32_t pair) {
  const int from = LaneId() % 4 * 8 + LaneId() / 8;
  return __byte_perm(__shfl_sync(kAllLanes, pair, from), __shfl_sync(kAllLanes, pair, from + 4),
                     LaneId() / 4 % 2 == 0 ? 0x5410 : 0x7632);
}

// Copies 16 bytes to shared memory, or zeros. From Ampere on, it only starts the copy.
TANDEM_DEVICE void StartCopy(uint4* to, const void* from, bool present = true) {
#if __CUDA_ARCH__ >= 800
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
               "r"(present ? 16 : 0)
               : "memory");
#else
  *to = present ? __ldcg(static_cast<const uint4*>(from)) : uint4{};
#endif
}

TANDEM_DEVICE void StartCopy(float* to, const float* from) {
#if __CUDA_ARCH__ >= 800
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(from) : "memory");
#else
  *to = __ldcg(from);
#endif
}

// A whole block calls this, and then sees what all its threads have copied.
TANDEM_DEVICE void AwaitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

// A hint, which a whole warp gives. Both arguments are multiples of 16.
TANDEM_DEVICE void WarpPrefetchToL2([[maybe_unused]] const std::byte* address, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12000
  if (LaneId() == 0) PrefetchToL2(address, bytes);
#elif __CUDA_ARCH__ >= 750
  for (int at = 128 * LaneId(); at < bytes; at += 128 * kWarp)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address + at));
#endif
}

TANDEM_DEVICE uint32_t PackHalves(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

// a * b + c, on pairs.
TANDEM_DEVICE uint32_t FmaHalves(uint32_t a, [[maybe_unused]] uint32_t b, [[maybe_unused]] uint32_t c) {
#if __CUDA_ARCH__ >= 700
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
#endif
  return a;
}

// ((word & mask) | fill) - subtrahend, on pairs, in two instructions.
TANDEM_DEVICE uint32_t MaskedHalves(uint32_t word, [[maybe_unused]] uint32_t mask,
                                    [[maybe_unused]] uint32_t fill, [[maybe_unused]] uint32_t subtrahend) {
#if __CUDA_ARCH__ >= 700
  asm("lop3.b32 %0, %0, %1, %2, (0xF0 & 0xCC) | 0xAA;" : "+r"(word) : "r"(mask), "r"(fill));
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(word) : "r"(subtrahend));
#endif
  return word;
}

TANDEM_DEVICE float PowerBelow(float positive) {
  return __uint_as_float(__float_as_uint(positive) & 0x7F800000U);
}

// The power of two that a vector is divided by before it is rounded to halves. It is 1 unless the `largest`
// element would then overflow, or smaller ones lose digits.
TANDEM_DEVICE float HalfDivisor(float largest) {
  if (largest == 0 || (largest >= 0x1p-4F && largest < 0x1p15F)) return 1;
  return PowerBelow(fminf(fmaxf(largest, 0x1p-30F), 0x1p100F)) * 0x1p-10F;
}

}  // namespace tandem::cuda
