#include "comm/cuda/transports.h"

#include <algorithm>

#include "comm/cuda/links.h"
#include "kernels/cuda/errors.h"

namespace tandem {
namespace cuda {

std::vector<Die*> AsDies(const std::vector<Backend*>& backends) {
  std::vector<Die*> dies(backends.size());
  std::transform(backends.begin(), backends.end(), dies.begin(),
                 [](Backend* backend) { return static_cast<Die*>(backend); });
  return dies;
}

float* Contiguous(const Message& message, int rows) {
  const Message::Piece& piece = message.pieces[0];
  return message.piece_count == 1 && (piece.runs(rows) == 1 || piece.pitch == piece.width) ? piece.data
                                                                                           : nullptr;
}

absl::Status AnotherDieFailed() { return absl::AbortedError("another die failed"); }

absl::Status TimedOut(int barrier, absl::Duration timeout) {
  return absl::DeadlineExceededError(absl::StrCat("another die did not reach barrier ", barrier, " within ",
                                                  absl::FormatDuration(timeout),
                                                  "; if it is only slow, raise --timeout"));
}

}  // namespace cuda

absl::StatusOr<Transports> CreateGpuTransports(Comm comm, const std::vector<Backend*>& dies,
                                               const LinkShape& shape, const absl::Status& peer_access,
                                               absl::Duration timeout) {
  const cuda::Links links = {cuda::AsDies(dies), shape, timeout};
  for (cuda::Die* die : links.dies) {
    RETURN_IF_ERROR(die->Bind());
    RETURN_IF_CUDA_ERROR(cuda::LoadExchangeKernels());
  }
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
      return cuda::CreateNcclTransports(links, comm == Comm::kNcclSendRecv, peer_access.ok());
    default:
      return absl::InvalidArgumentError("no transport was chosen");
  }
}

}  // namespace tandem
