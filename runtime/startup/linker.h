#pragma once

#include "absl/status/statusor.h"
#include "comm/transport.h"
#include "runtime/execute/workers.h"
#include "runtime/startup/dies.h"

namespace tandem {

// Takes the first of the plan's transports that passes its trial, and settles config.comm and
// config.graphs, logging each choice. One die gets no ends, nor do those of other ranks.
absl::StatusOr<Transports> LinkDies(const Plan& plan, Dies& dies, Workers& workers, const Hooks& hooks,
                                    RunConfig& config);

}  // namespace tandem
