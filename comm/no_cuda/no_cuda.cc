// What a build without CUDA answers when it is asked for GPUs. Only such a build compiles this file.
#include "comm/cuda/transports.h"
#include "kernels/cuda/cuda_backend.h"

namespace tandem {
namespace {

absl::Status NoCuda() {
  return absl::UnavailableError(
      "this build has no CUDA; to use GPUs, run tools/start.sh on a machine that has one");
}

}  // namespace

absl::StatusOr<std::vector<GpuInfo>> ListGpus() { return NoCuda(); }

absl::StatusOr<std::vector<std::unique_ptr<Backend>>> CreateCudaBackends(const CudaOptions& /*options*/) {
  return NoCuda();
}

absl::StatusOr<std::vector<std::unique_ptr<Transport>>> CreatePeerTransports(
    const std::vector<Backend*>& /*dies*/, const LinkOptions& /*options*/) {
  return NoCuda();
}

absl::StatusOr<std::vector<std::unique_ptr<Transport>>> CreateNcclTransports(
    const std::vector<Backend*>& /*dies*/, const LinkOptions& /*options*/) {
  return NoCuda();
}

}  // namespace tandem
