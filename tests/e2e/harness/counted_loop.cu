// For blocks of 64 threads. Lanes leave a marked loop after different numbers of turns, which they learn from
// the other warp.
namespace tandem::cuda::matvec {

template <int kGroup, bool kHalves>
__global__ void Kernel(int least) {
  __shared__ int turns[64];
  const int thread = static_cast<int>(threadIdx.x);
  turns[thread] = least + static_cast<int>(blockIdx.x) + thread / 10;
  __syncthreads();
#pragma unroll 1
  for (int turn = turns[63 - thread]; turn > 0; --turn) asm volatile("pmevent.mask 1;");
}

template __global__ void Kernel<1, false>(int);

}  // namespace tandem::cuda::matvec
