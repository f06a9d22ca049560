// What the GPU transports share, and how each is made.
#pragma once

#include <memory>
#include <vector>

#include "comm/cuda/transports.h"
#include "kernels/cuda/device/die.h"

namespace tandem::cuda {

struct Links {
  std::vector<Die*> dies;  // Null for those of other ranks, which only NCCL reaches.
  LinkShape shape;
  absl::Duration timeout;
  Ranks ranks = {};
};

std::vector<Die*> AsDies(const std::vector<Backend*>& backends);

// Direct writes by kernels: into the receiving die's memory, or into pinned memory on the host.
absl::StatusOr<Transports> CreateMailboxTransports(const Links& links, bool through_host);

absl::StatusOr<Transports> CreateCopyTransports(const Links& links);

// `own_sum`: an all-reduce is grouped sends and receives, and a local sum.
absl::StatusOr<Transports> CreateNcclTransports(const Links& links, bool own_sum, bool peer_access,
                                                const std::string& library);

// A message's memory if it has no gaps, so that it needs no packing; else null.
float* Contiguous(const Message& message, int rows);

// Errors that every transport gives alike.
absl::Status AnotherDieFailed();
absl::Status TimedOut(int barrier, absl::Duration timeout);

}  // namespace tandem::cuda
