// The part of NCCL's interface that the fake has. Results are 0 for success.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace tandem::fake {

inline constexpr int kNcclFloat = 7;

struct NcclId {
  char bytes[128];
};

extern "C" {
int ncclGetVersion(int* version);
const char* ncclGetErrorString(int result);
int ncclCommInitAll(void** comms, int count, const int* devices);
int ncclGetUniqueId(NcclId* id);
int ncclCommInitRank(void** comm, int count, NcclId id, int rank);
int ncclCommGetAsyncError(void* comm, int* result);
int ncclCommAbort(void* comm);
int ncclGroupStart();
int ncclGroupEnd();
int ncclAllReduce(const void* from, void* to, size_t count, int type, int op, void* comm,
                  cudaStream_t stream);
int ncclSend(const void* from, size_t count, int type, int peer, void* comm, cudaStream_t stream);
int ncclRecv(void* to, size_t count, int type, int peer, void* comm, cudaStream_t stream);
}

}  // namespace tandem::fake
