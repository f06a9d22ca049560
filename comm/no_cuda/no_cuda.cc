// What a build without CUDA answers when it is asked for GPUs. Only such a build compiles this file.
#include "comm/cuda/transports.h"
#include "comm/nccl_output.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/device/profiler_range.h"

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

absl::StatusOr<bool> OffersPeerAccess(int /*from*/, int /*to*/) { return NoCuda(); }

absl::StatusOr<bool> HasNvlink(int /*first*/, int /*second*/) { return NoCuda(); }

absl::StatusOr<std::unique_ptr<PeerAccess>> TryPeerAccess(const std::vector<Backend*>& /*dies*/,
                                                          const std::vector<Route>& /*routes*/,
                                                          bool /*by_kernel*/) {
  return NoCuda();
}

absl::StatusOr<Transports> CreateGpuTransports(Comm /*comm*/, const std::vector<Backend*>& /*dies*/,
                                               const LinkShape& /*shape*/,
                                               const absl::Status& /*peer_access*/,
                                               absl::Duration /*timeout*/,
                                               const std::string& /*nccl_library*/, const Ranks& /*ranks*/) {
  return NoCuda();
}

void DivertOutputWhileNcclStarts(bool /*divert*/) {}

absl::Status CopyPastQueue(Backend& /*backend*/, void* /*to*/, const void* /*from*/, size_t /*bytes*/) {
  return NoCuda();
}

void ProfilerRange::Push(const char* /*name*/) {}
void ProfilerRange::Pop() {}

}  // namespace tandem
