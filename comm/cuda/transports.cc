#include "comm/cuda/transports.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "comm/cuda/links.h"
#include "kernels/base/option.h"
#include "kernels/cuda/device/errors.h"

namespace tandem {
namespace cuda {

std::vector<Die*> AsDies(const std::vector<Backend*>& backends) {
  std::vector<Die*> dies(backends.size());
  std::transform(backends.begin(), backends.end(), dies.begin(),
                 [](Backend* backend) { return static_cast<Die*>(backend); });
  return dies;
}

float* Contiguous(const Message& message, int rows) {
  const Message::Segment& piece = message.segments[0];
  return message.segment_count == 1 && (piece.runs(rows) == 1 || piece.pitch == piece.width) ? piece.data
                                                                                             : nullptr;
}

absl::Status AnotherDieFailed() { return absl::AbortedError("another die failed"); }

absl::Status TimedOut(int barrier, absl::Duration timeout) {
  return TimedOutAt(barrier, absl::StrCat("another die did not reach barrier ", barrier, " within ",
                                          absl::FormatDuration(timeout), "; if it is only slow, raise ",
                                          Option("timeout")));
}

}  // namespace cuda

absl::StatusOr<Transports> CreateGpuTransports(Comm comm, const std::vector<Backend*>& dies,
                                               const LinkShape& shape, const absl::Status& peer_access,
                                               absl::Duration timeout, const std::string& nccl_library,
                                               const Ranks& ranks) {
  cuda::Links links = {cuda::AsDies(dies), shape, timeout, ranks};
  for (cuda::Die* die : links.dies) {
    RETURN_IF_ERROR(die->Bind());
    RETURN_IF_CUDA_ERROR(cuda::LoadExchangeKernels());
  }
  links.dies.insert(links.dies.begin(), ranks.first_own(), nullptr);
  links.dies.resize(shape.dies);
  switch (comm) {
    case Comm::kPeer:
      RETURN_IF_ERROR(peer_access);
      return cuda::CreateMailboxTransports(links, /*through_host=*/false);
    case Comm::kHost:
      return cuda::CreateMailboxTransports(links, /*through_host=*/true);
    case Comm::kCopy:
      return cuda::CreateCopyTransports(links);
    case Comm::kNccl:
    case Comm::kNcclSendRecv:
      return cuda::CreateNcclTransports(links, comm == Comm::kNcclSendRecv, peer_access.ok(), nccl_library);
    default:
      return absl::InvalidArgumentError("no transport was chosen");
  }
}

absl::Status CopyPastQueue(Backend& backend, void* to, const void* from, size_t bytes) {
  cudaStream_t stream = static_cast<cuda::Die&>(backend).side_queue().stream;
  RETURN_IF_CUDA_ERROR(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
  const absl::Time deadline = absl::Now() + absl::Milliseconds(200);
  cudaError_t state = cudaStreamQuery(stream);
  while (state == cudaErrorNotReady && absl::Now() < deadline) state = cudaStreamQuery(stream);
  return cuda::ToStatus(state, "a copy");
}

}  // namespace tandem
