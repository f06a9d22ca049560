// Links between dies that CreateCudaBackends made. This header needs no CUDA header.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "comm/mpi/ranks.h"
#include "comm/transport.h"
#include "kernels/backend.h"

namespace tandem {

// Peer access between GPUs, for as long as this lives. It must outlive every use of it.
class PeerAccess {
 public:
  virtual ~PeerAccess() = default;

  // Why dies cannot use each other's memory: kUnavailable if the driver offers no access in some direction,
  // kDataLoss if it does but data did not arrive intact. Nothing stays enabled then.
  virtual const absl::Status& status() const = 0;
};

// Between two GPUs, by their ordinals.
absl::StatusOr<bool> OffersPeerAccess(int from, int to);
absl::StatusOr<bool> HasNvlink(int first, int second);

// Queries and enables access along each route, then sends changing patterns over it by copy and, if
// `by_kernel`, by kernels' stores and loads, within a deadline. If the program has given a command to
// SetLinkTestCommand, a child process goes first, and a link that hangs or fails there is left alone.
absl::StatusOr<std::unique_ptr<PeerAccess>> TryPeerAccess(const std::vector<Backend*>& dies,
                                                          const std::vector<Route>& routes,
                                                          bool by_kernel = true);

// `peer_access` is PeerAccess::status for AllRoutes(shape). Without it, Comm::kPeer is refused and NCCL is
// told not to try. kUnavailable also if NCCL cannot be loaded, or is too old for these dies. The ends are
// destroyed on their dies' threads, all at once, and before the dies. Several ranks need NCCL; they call this
// together, each with its own dies, and get the ends of those.
absl::StatusOr<Transports> CreateGpuTransports(Comm comm, const std::vector<Backend*>& dies,
                                               const LinkShape& shape, const absl::Status& peer_access,
                                               absl::Duration timeout, const std::string& nccl_library = "",
                                               const Ranks& ranks = {});

// Copies from a die that may be stuck to pinned host memory, beside the work that it has queued. It gives up
// after a moment.
absl::Status CopyPastQueue(Backend& backend, void* to, const void* from, size_t bytes);

}  // namespace tandem
