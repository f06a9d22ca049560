// Links between dies that CreateCudaBackends made. This header needs no CUDA header.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "comm/transport.h"
#include "kernels/backend.h"

namespace tandem {

struct LinkOptions {
  int width = 0;  // Floats per row of an exchange.
  int max_rows = 0;
  absl::Duration timeout;
};

// Kernels write straight into the other dies' memory. kUnavailable if the dies have no peer access.
absl::StatusOr<std::vector<std::unique_ptr<Transport>>> CreatePeerTransports(
    const std::vector<Backend*>& dies, const LinkOptions& options);

// NCCL's all-reduce. kUnavailable if the library cannot be loaded, or is too old for these dies.
absl::StatusOr<std::vector<std::unique_ptr<Transport>>> CreateNcclTransports(
    const std::vector<Backend*>& dies, const LinkOptions& options);

}  // namespace tandem
