#include "tests/cuda/specimens.h"

namespace tandem::specimens {
namespace {

__constant__ float scale;

__global__ void PlainKernel(char shift, Parcel parcel) { *parcel.last = scale * parcel.before[shift + 1]; }

__global__ void __launch_bounds__(kBoundedThreads) BoundedKernel(char* out) {
  __shared__ char staged[kBoundedSharedBytes];
  staged[threadIdx.x] = *out;
  __syncthreads();
  *out = staged[blockIdx.x];
}

// Volatile accesses keep their order, so all the values are held at once.
__global__ void GreedyKernel(volatile float* data) {
  constexpr int kValues = 100;
  float values[kValues];
#pragma unroll
  for (int i = 0; i < kValues; ++i) values[i] = data[i];
#pragma unroll
  for (int i = 0; i < kValues; ++i) data[i] = values[kValues - 1 - i];
}

}  // namespace

void Plain(dim3 grid, dim3 block, cudaStream_t stream, const Parcel& parcel) {
  PlainKernel<<<grid, block, 0, stream>>>(0, parcel);
}

void Bounded(int threads, size_t dynamic_shared_bytes, cudaStream_t stream) {
  BoundedKernel<<<1, threads, dynamic_shared_bytes, stream>>>(nullptr);
}

void Greedy(int threads, cudaStream_t stream) { GreedyKernel<<<1, threads, 0, stream>>>(nullptr); }

void Load() {
  cudaFuncAttributes attributes = {};
  cudaFuncGetAttributes(&attributes, PlainKernel);
}

void SetAttribute() { cudaFuncSetAttribute(PlainKernel, cudaFuncAttributePreferredSharedMemoryCarveout, 50); }

void SetConstant(cudaStream_t stream) {
  static const float value = 2;
  cudaMemcpyToSymbolAsync(scale, &value, sizeof(value), 0, cudaMemcpyHostToDevice, stream);
}

#if CUDART_VERSION >= 13000
namespace {

struct Large {
  float filler[1024];
  float* last;
};

__global__ void LargeKernel([[maybe_unused]] Large large) {}

}  // namespace

void WithLargeParameter(cudaStream_t stream, float* last) { LargeKernel<<<1, 1, 0, stream>>>({{}, last}); }

void WithLaunchAttribute(cudaStream_t stream) {
  cudaLaunchAttribute overlap = {};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {dim3(1), dim3(1), 0, stream, &overlap, 1};
  cudaLaunchKernelEx(&config, PlainKernel, char{0}, Parcel());
}
#endif

}  // namespace tandem::specimens
