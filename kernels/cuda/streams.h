// The stream that a die works on: a whole GPU's, or one that is confined to some of its multiprocessors.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem::cuda {

struct DieStream {
  std::unique_ptr<CUstream_st, std::function<void(cudaStream_t)>> stream;
  int sms = 0;
};

// Both work on the current device.
absl::StatusOr<DieStream> CreateStream(int device);

// Two disjoint partitions (green contexts) of `sms` multiprocessors each; 0 asks for half of them.
absl::StatusOr<std::vector<DieStream>> CreatePartitions(int device, int sms);

}  // namespace tandem::cuda
