// A small matvec that passes the machine-code check. Each macro plants one fault.
#include "kernels/base/dtype.h"

namespace tandem {

template <DType kType>
__device__ __forceinline__ void Mark() {
#ifdef __CUDA_ARCH__
  asm volatile("pmevent.mask %0;" ::"n"(1 << 8 | static_cast<int>(kType)));
#endif
}

// 16 loads, 128 ANDs and 128 multiply-adds a slab.
template <DType kType>
__global__ void Multiply(const uint32_t* words, int slabs, float x, float* out) {
  float sum = 0;
#ifdef MARK_OUTSIDE
  Mark<kType>();
#endif
#pragma unroll 1
  for (int slab = 0; slab < slabs; ++slab, words += 16) {
#ifndef MARK_OUTSIDE
    Mark<kType>();
#endif
#pragma unroll
    for (int i = 0; i < 128; ++i) {
      const float code = __uint_as_float(words[i / 8] & 7U << i % 8 * 3);
#ifdef LONGER
      sum *= x;
#endif
#ifdef FLUSH_ONE
      if (i == 0) {
        asm("fma.rn.ftz.f32 %0, %1, %2, %0;" : "+f"(sum) : "f"(code), "f"(x));
        continue;
      }
#endif
      sum = fmaf(code, x, sum);
    }
  }
  *out = __expf(sum) + __fdividef(x, sum) + sqrtf(sum);  // These flush, and may.
}

#ifdef SPILL
__global__ void __launch_bounds__(1024, 4) Crowded(volatile float* values) {
  float kept[96];
#pragma unroll
  for (int i = 0; i < 96; ++i) kept[i] = values[i];
#pragma unroll
  for (int i = 0; i < 96; ++i) values[i] = kept[95 - i];
}
#endif

using Kernel = void (*)(const uint32_t*, int, float, float*);
Kernel kernels[] = {Multiply<DType::kQ3_K>,   Multiply<DType::kQ4_K>, Multiply<DType::kQ5_K>,
                    Multiply<DType::kQ6_K>,   Multiply<DType::kQ8_0>, Multiply<DType::kIQ3_XXS>,
                    Multiply<DType::kIQ4_XS>, Multiply<DType::kIQ3_S>};

#ifdef NEW_CALLS
extern "C" int cuInit(unsigned flags);
int Call() { return cudaLaunchKernelExC(nullptr, nullptr, nullptr) + cuInit(0); }
#endif

}  // namespace tandem
