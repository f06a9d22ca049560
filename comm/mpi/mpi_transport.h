#pragma once

#include "absl/time/time.h"
#include "comm/mpi/ranks.h"
#include "comm/transport.h"

namespace tandem {

// The ends of this rank's CPU dies. An exchange among those alone goes as `comm` says, and any other through
// MPI, with the same bits. `timeout` bounds each wait.
Transports CreateMpiTransports(const Ranks& ranks, Comm comm, const LinkShape& shape, absl::Duration timeout);

}  // namespace tandem
