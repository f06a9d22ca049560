// NCCL, loaded at run time and used within its 2.14 API: no one version serves both a K80 and partitions.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace tandem::cuda {

// The few declarations of NCCL's own header that are needed, all unchanged since 2.7.
struct NcclComm;

struct Nccl {
  using Result = int;
  static constexpr int kFloat = 7;
  static constexpr int kSum = 0;

  // Sets NCCL's defaults for such dies, and loads it. NCCL reads its settings once per process.
  struct Use {
    int partition_sms = 0;  // 0 for whole GPUs.
    bool peer_access = true;
    std::string library = {};  // Empty: libnccl.so.2.
    bool network = false;      // Some dies are in other machines.
  };
  static absl::StatusOr<const Nccl*> Open(const Use& use);

  // kUnavailable, with the versions that would do, if this one cannot start on the device.
  absl::Status CheckRunsOn(int device) const;

  absl::Status Check(Result result) const;

  // One rank per device. Aborting one also ends its waiting kernels, but first waits until every graph
  // that captured it has been destroyed.
  using Comm = std::unique_ptr<NcclComm, Result (*)(NcclComm*)>;
  absl::StatusOr<std::vector<Comm>> Connect(const std::vector<int>& devices, absl::Duration timeout) const;

  // The same for `size` ranks in several processes, which all call this with the `id` that one has made.
  // These devices become the ranks from `first` on.
  struct UniqueId {
    char bytes[128];
  };
  using KeepWaiting = absl::FunctionRef<absl::Status()>;
  absl::StatusOr<std::vector<Comm>> Join(const UniqueId& id, int size, int first,
                                         const std::vector<int>& devices, absl::Duration timeout,
                                         KeepWaiting keep_waiting) const;

  // No call reports the route, and NCCL falls back to host memory without a word, so this reads its log.
  std::string DescribeRoute() const;

  Result (*get_version)(int*) = nullptr;
  const char* (*error_string)(Result) = nullptr;
  Result (*init_all)(NcclComm**, int, const int*) = nullptr;
  Result (*get_unique_id)(UniqueId*) = nullptr;
  Result (*init_rank)(NcclComm**, int, UniqueId, int) = nullptr;
  Result (*async_error)(NcclComm*, Result*) = nullptr;
  Result (*abort)(NcclComm*) = nullptr;
  Result (*all_reduce)(const void*, void*, size_t, int, int, NcclComm*, cudaStream_t) = nullptr;
  Result (*send)(const void*, size_t, int, int, NcclComm*, cudaStream_t) = nullptr;
  Result (*receive)(void*, size_t, int, int, NcclComm*, cudaStream_t) = nullptr;
  Result (*group_start)() = nullptr;
  Result (*group_end)() = nullptr;
  int version = 0;
  std::string log_path;  // Empty if the user has taken NCCL's log over.
};

}  // namespace tandem::cuda
