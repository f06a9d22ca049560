// Kernels that exist to have their launches judged.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace tandem::specimens {

inline constexpr int kBoundedThreads = 256;
inline constexpr size_t kBoundedSharedBytes = 20 << 10;

struct Parcel {
  char kind = 0;
  float* before = nullptr;
  int filler[100] = {};
  float* last = nullptr;
};

void Plain(dim3 grid, dim3 block, cudaStream_t stream, const Parcel& parcel);

// At most kBoundedThreads threads, and kBoundedSharedBytes of static shared memory.
void Bounded(int threads, size_t dynamic_shared_bytes, cudaStream_t stream);

// 65 to 255 registers per thread.
void Greedy(int threads, cudaStream_t stream);

// These concern Plain, on the current device.
void Load();
void SetAttribute();
void SetConstant(cudaStream_t stream);

#if CUDART_VERSION >= 13000  // Older toolkits target cards for which these do not compile.
void WithLargeParameter(cudaStream_t stream, float* last);
void WithLaunchAttribute(cudaStream_t stream);
#endif

}  // namespace tandem::specimens
