// Turns the settings into backends and transports, and is the only part that knows their kinds.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/transport.h"
#include "kernels/backend.h"
#include "runtime/plan/program.h"

namespace tandem {

// Settles the dies, scheme, graphs and threads in `config`, logging each choice, and opens the dies that
// the scheme uses. kUnavailable means that this machine or this build lacks what was asked for.
absl::StatusOr<std::vector<std::unique_ptr<Backend>>> OpenDies(RunConfig& config, size_t weight_bytes);

// Settles config.comm likewise. Gives one end per die, or none for a single die.
absl::StatusOr<std::vector<std::unique_ptr<Transport>>> LinkDies(RunConfig& config,
                                                                 const std::vector<Backend*>& dies, int width,
                                                                 int max_rows);

}  // namespace tandem
