// What mpirun or srun has told this process, and MPI for one that it has started.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "comm/mpi/mpi_calls.h"

namespace tandem {

// The processes that were started together with this one, itself included. It needs no MPI.
int LaunchedRanks();

// A random text that the kernel has drawn when the machine started.
std::string BootId();

// Unless told otherwise, Open MPI binds each process to one core or socket, as suits programs of one thread.
// This gives the calling thread, and those that it starts, the whole machine again.
void UndoDefaultBinding();

// From the module beside the program, or in its package's lib/tandem.
absl::StatusOr<std::unique_ptr<MpiCalls>> LoadMpi();

}  // namespace tandem
