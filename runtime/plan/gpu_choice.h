// What `--dies auto` takes from a machine's GPUs.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/cuda_backend.h"

namespace tandem {

struct GpuChoice {
  std::vector<int> devices;
  std::string reason;  // Also names the GPUs that were left out.
};

// Takes identical GPUs that this build has code for, the dies of one board first: as few as hold the
// weights, but two if there are two, unless `only_one`.
absl::StatusOr<GpuChoice> ChooseGpus(const std::vector<GpuInfo>& gpus, size_t weight_bytes, bool only_one);

}  // namespace tandem
