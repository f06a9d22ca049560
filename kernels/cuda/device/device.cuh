// What all kernels share: launching, ordering, and sums across a warp.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/cuda/launchers.h"

#define TANDEM_DEVICE __device__ __forceinline__

namespace tandem::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFFU;

constexpr size_t kUnaskedSharedBytes = 44 << 10;

struct Shape {
  Shape(dim3 blocks, int threads, size_t shared_bytes = 0)
      : blocks(blocks), threads(threads), shared_bytes(shared_bytes) {}
  Shape(int blocks, int threads) : Shape(dim3(blocks), threads) {}
  dim3 blocks;
  int threads;
  size_t shared_bytes;
};

// Every kernel launched through this must call AwaitPrevious before it touches what another kernel of the
// step may write, except to make a guess that it then checks.
template <typename... Params, typename... Args>
void Launch(Queue& queue, void (*kernel)(Params...), const Shape& shape, const Args&... args) {
  // With its static memory, such a block may need more than a kernel gets unasked. Dies that share the card
  // share the setting, so they all ask for the same.
  if (queue.error == cudaSuccess && shape.shared_bytes > kUnaskedSharedBytes) {
    cudaFuncAttributes attributes = {};
    queue.error = cudaFuncGetAttributes(&attributes, kernel);
    const int most = queue.shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
    if (queue.error == cudaSuccess && attributes.maxDynamicSharedSizeBytes < most)
      queue.error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most);
  }
  if (queue.error != cudaSuccess) return;
#if CUDART_VERSION >= 12000
  cudaLaunchAttribute overlap = {};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      shape.blocks,       dim3(shape.threads),
      shape.shared_bytes, queue.stream,
      &overlap,           queue.dependent_launch && queue.follows_kernel ? 1U : 0U};
  queue.error = cudaLaunchKernelEx(&config, kernel, args...);
#else
  kernel<<<shape.blocks, shape.threads, shape.shared_bytes, queue.stream>>>(args...);
  queue.error = cudaGetLastError();
#endif
  queue.follows_kernel = true;
  queue.hinted = nullptr;
}

// For the launch bounds of a decode kernel of 512 threads. A block then takes half of a modern
// multiprocessor, so the next kernel finds room beside it. A K80 has twice the registers.
constexpr int HalfSmBlocks() {
#if __CUDA_ARCH__ == 370
  return 3;
#else
  return 2;
#endif
}

// Whether this code is of an architecture that has Queue::dependent_launch.
#if __CUDA_ARCH__ >= 900
constexpr bool kCanOverlap = true;
#else
constexpr bool kCanOverlap = false;
#endif

TANDEM_DEVICE void LetNextStart() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

TANDEM_DEVICE void AwaitPrevious() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A hint, which cards before Hopper ignore. Both arguments are multiples of 16.
TANDEM_DEVICE void PrefetchToL2([[maybe_unused]] const void* address, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12000
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// The same for one line of the cache, at any address.
TANDEM_DEVICE void PrefetchToL2([[maybe_unused]] const void* address) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12000
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

TANDEM_DEVICE int LaneId() { return static_cast<int>(threadIdx.x % kWarp); }
TANDEM_DEVICE int WarpId() { return static_cast<int>(threadIdx.x / kWarp); }
TANDEM_DEVICE int WarpCount() { return static_cast<int>(blockDim.x / kWarp); }

// Tells the compiler that all lanes have this value. A loop that it knows to be uniform can keep addresses in
// the warp's own registers, which saves an addition per look-up in a table. Kepler has none.
TANDEM_DEVICE int Uniform(int value) {
#if __CUDA_ARCH__ >= 750
  return __shfl_sync(kAllLanes, value, 0);
#else
  return value;
#endif
}

// The sum over each run of `lanes` lanes (a power of two), in all of them.
TANDEM_DEVICE float WarpSum(float value, int lanes = kWarp) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

TANDEM_DEVICE uint32_t WarpMax(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
#endif
}

TANDEM_DEVICE float WarpLargest(float magnitude) {
  return __uint_as_float(WarpMax(__float_as_uint(magnitude)));
}

// Sums kCount values over each set of kLanes lanes that lie kStride apart, halving the values that a lane
// holds at each step. Lane l of a set ends with the sum of values[l * kCount / kLanes].
template <int kLanes, int kStride = 1, int kCount>
TANDEM_DEVICE float SumEach(const float (&values)[kCount]) {
  constexpr int kDistance = kLanes / 2 * kStride;
  if constexpr (kLanes == 1) {
    return values[0];
  } else if constexpr (kCount == 1) {
    const float sum[1] = {values[0] + __shfl_xor_sync(kAllLanes, values[0], kDistance)};
    return SumEach<kLanes / 2, kStride>(sum);
  } else {
    const bool upper = (threadIdx.x & kDistance) != 0;
    float kept[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float low = values[i];
      const float high = values[i + kCount / 2];
      kept[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kDistance);
    }
    return SumEach<kLanes / 2, kStride>(kept);
  }
}

// A number above 0 that orders as `value` does, with NaN above all.
TANDEM_DEVICE uint32_t OrderKey(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);  // Makes the two zeros equal.
  if (value != value) return ~0U;
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
}

TANDEM_DEVICE float FromOrderKey(uint32_t key) {
  return __uint_as_float((key >> 31) != 0 ? key & 0x7FFFFFFFU : ~key);
}

// One instruction each, where the intrinsics add four to serve denormals.
TANDEM_DEVICE float Reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Exact for values below two million, and much shorter than an integer division.
TANDEM_DEVICE int SmallQuotient(int value, int divisor) {
  return static_cast<int>((static_cast<float>(value) + 0.5F) * Reciprocal(static_cast<float>(divisor)));
}

TANDEM_DEVICE float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TANDEM_DEVICE float Sigmoid(float x) { return Reciprocal(1.0F + Exp2(x * -static_cast<float>(M_LOG2E))); }
TANDEM_DEVICE float Silu(float x) { return x * Sigmoid(x); }
TANDEM_DEVICE float HalfBits(uint32_t bits) {
  return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
}

TANDEM_DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
TANDEM_DEVICE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
TANDEM_DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

TANDEM_DEVICE float Largest(float4 v) {
  return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
}

TANDEM_DEVICE float Dot(float4 a, float4 b, float sum = 0) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// Four elements from `col` on of a row that is `cols` long, and zeros past its end. Rows of a dense
// buffer are aligned if their length is a multiple of four.
TANDEM_DEVICE float4 LoadAligned(const float* row, int col, int cols) {
  return col < cols ? __ldcg(reinterpret_cast<const float4*>(row + col)) : float4{};
}

TANDEM_DEVICE float4 LoadSingly(const float* row, int col, int cols) {
  const auto one = [&](int at) { return at < cols ? __ldcg(row + at) : 0.0F; };
  return {one(col), one(col + 1), one(col + 2), one(col + 3)};
}

TANDEM_DEVICE float4 LoadFour(const float* row, int col, int cols) {
  return cols % 4 == 0 ? LoadAligned(row, col, cols) : LoadSingly(row, col, cols);
}

// One of [experts][rows]. A failed exchange may have left anything as the expert.
TANDEM_DEVICE float ExpertsBias(const float* biases, int experts, int rows, int expert, int row) {
  return __ldg(biases + min(static_cast<uint32_t>(expert), experts - 1U) * rows + row);
}

}  // namespace tandem::cuda
