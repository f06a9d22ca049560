#pragma once
#include <cstdio>
#include <vector>
#include "kernels/cuda/device/stopwatch.cuh"
#ifdef TRACING
namespace tandem::cuda {
namespace {
constexpr unsigned kTraceSlots = 1 << 17;
__device__ unsigned long long trace_data[kTraceSlots][8];
__device__ unsigned trace_next;
__device__ int trace_on;
__shared__ unsigned long long* trace_slot;
struct TraceHook { TraceHook() { TraceHooks().push_back([](bool start) {
  const char* name = getenv("TRACE"); if (!name) return; cudaDeviceSynchronize();
  int on = 1; if (start) { cudaMemcpyToSymbol(trace_on, &on, 4); return; }
  std::vector<unsigned long long> d(kTraceSlots * 8); cudaMemcpyFromSymbol(d.data(), trace_data, d.size() * 8);
  FILE* f = fopen(name, "ab"); fwrite(d.data(), 8, d.size(), f); fclose(f); }); } } trace_hook;
}
#define TRACE_START(id) do { if (threadIdx.x == 0) { const auto now = Nanoseconds(); trace_slot = nullptr; if (trace_on) { unsigned sm; asm("mov.u32 %0, %%smid;" : "=r"(sm)); \
  auto* s = trace_data[atomicAdd(&trace_next, 1) % kTraceSlots]; trace_slot = s; s[0] = (unsigned long long)(gridDim.x * gridDim.y * gridDim.z) << 32 | (blockDim.x / 32) << 24 | sm << 8 | (id); s[1] = now; for (int i = 2; i < 8; ++i) s[i] = 0; } } } while (0)
#define TRACE(i) do { if (threadIdx.x == 0 && trace_slot) trace_slot[1 + (i)] = Nanoseconds(); } while (0)
}
#else
#define TRACE_START(id)
#define TRACE(i)
#endif
