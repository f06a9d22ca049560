// Turns `--dies` into backends.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/cuda/transports.h"
#include "comm/trial.h"
#include "kernels/backend.h"
#include "models/spec.h"
#include "runtime/config.h"
#include "runtime/hooks.h"
#include "runtime/plan/planner.h"

namespace tandem {

struct Dies {
  std::vector<std::unique_ptr<Backend>> backends;  // In the order of their places: a board's dies adjoin.
  std::unique_ptr<PeerAccess> peer_access;         // Null for CPU dies.
  Machine machine;

  // One per die if the transport's trial recorded graphs. They last as long as the transport, since NCCL
  // frees a destroyed graph's memory in a later call, when another die may be waiting.
  std::vector<std::optional<Trial>> trials;
};

// Settles config.dies and config.threads, logging each choice, opens the dies (only the first under the
// scheme `single`), and tries peer access between the first two. kUnavailable means that this machine or this
// build lacks what was asked for.
absl::StatusOr<Dies> OpenDies(const ModelSpec& spec, RunConfig& config, const Hooks& hooks = {});

}  // namespace tandem
