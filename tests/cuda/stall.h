// A kernel that does nothing for a while. This header needs neither CUDA's nor Abseil's.
#pragma once

#include <cstdint>

struct CUstream_st;

namespace tandem {

class Backend;

// `nanoseconds` is pinned host memory, read when the kernel runs, so a graph's stall can be changed.
void QueueStall(Backend& gpu_die, const uint64_t* nanoseconds);
void LaunchStall(CUstream_st* stream, const uint64_t* nanoseconds);

}  // namespace tandem
