// What the operating system lets this process use.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cpu/cpu_backend.h"

namespace tandem::cpu {

// `root` is put before /proc and /sys.

// The processor time that the process's control groups allow, rounded up. Empty if there is no limit.
std::optional<int> ProcessorQuota(const std::string& root = "");

// A rough guess at one thread's arithmetic while all work, relative to a core of its own with AVX2.
double ThreadSpeed(InstructionSet instructions, const std::string& root = "");

// Memory that can be had without swapping, within the limits of the process's control groups.
size_t AvailableMemoryBytes(const std::string& root = "");

// Pages that cost nothing, and read as zeros, until they are written.
absl::StatusOr<Memory> MapZeroedPages(size_t bytes);

// Has such pages dealt out in turn to the memory of all sockets, so that reading them draws on all of it.
// Where the system forbids that, each still goes to the socket of the thread that first writes it.
void InterleaveOverSockets(std::byte* pages, size_t bytes);

}  // namespace tandem::cpu
