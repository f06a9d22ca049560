// The program as one of several processes that mpirun or srun has started.
#pragma once

#include "absl/status/status.h"
#include "comm/mpi/world.h"
#include "tools/cli/command.h"

namespace tandem {

// Runs the command; under a launcher, on rank 0 alone, while the others lend it their dies. An error is one
// for this process to report.
absl::Status RunOnRanks(Command& command);

// Null unless that has found several.
World* JoinedRanks();

// After a success, once the command and its engine are gone.
absl::Status FinishRanks();

// After a failure, once it has been reported: ends every rank.
void AbortRanks(int exit_status);

}  // namespace tandem
