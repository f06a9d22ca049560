// Turns `--dies` into backends.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/cuda/transports.h"
#include "comm/trial.h"
#include "kernels/backend.h"
#include "models/spec.h"
#include "runtime/config.h"
#include "runtime/plan/planner.h"
#include "runtime/startup/hooks.h"

namespace tandem {

struct Dies {
  std::vector<std::unique_ptr<Backend>> backends;  // In the order of their places: a board's dies adjoin.
  std::unique_ptr<PeerAccess> peer_access;         // Null for CPU dies.
  Machine machine;
  Ranks ranks;  // If there are several, `machine` has the dies of all.

  // One per die if the transport's trial recorded graphs. They last as long as the transport, since NCCL
  // frees a destroyed graph's memory in a later call, when another die may be waiting.
  std::vector<std::optional<Trial>> trials;
};

// Sets `peer_access` and `machine.peer_access` for these routes between the dies. Where an IOMMU makes access
// unsafe it stays off, unless `config` names a scheme or a transport that needs it.
absl::Status OpenRoutes(Dies& dies, const std::vector<Route>& routes, const RunConfig& config,
                        const Hooks& hooks);

// The child's side of SetLinkTestCommand (comm/link_child.h): the line that it must print for `pairs`.
std::string AnswerLinkTest(std::string_view pairs, const Hooks& hooks = {});

// Settles config.dies and config.threads, logging each choice, opens the dies (only the first where the
// plan will be `single`), and tries peer access between the first two. kUnavailable means that this machine
// or this build lacks what was asked for.
absl::StatusOr<Dies> OpenDies(const ModelSpec& spec, RunConfig& config, const Hooks& hooks = {});

// The ranks that share something of a machine.
struct Neighbours {
  int in_memory = 1;
  int on_processors = 1;
};

// The same for one of several ranks, which opens all that it settles on, whatever the scheme.
absl::StatusOr<Dies> OpenOwnDies(const ModelSpec& spec, RunConfig& config, Neighbours neighbours,
                                 const Hooks& hooks);

}  // namespace tandem
