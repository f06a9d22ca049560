// Plans, links, loads and warms up an engine's dies. All that they will ever need is allocated here.
#pragma once

#include <memory>

#include "runtime/engine.h"
#include "runtime/startup/hooks.h"

namespace tandem {

// Engine::Create, with ways in for the program and for tests.
absl::StatusOr<std::unique_ptr<Engine>> StartEngine(const Checkpoint& checkpoint, const RunConfig& config,
                                                    const Progress& progress, const Hooks& hooks);

// What the other ranks of Hooks::world do meanwhile. It returns once rank 0's engine has ended. `open` is
// called once, and the model's files are let go after loading.
absl::Status FollowEngine(absl::FunctionRef<absl::StatusOr<Checkpoint>()> open, const RunConfig& config,
                          const Hooks& hooks);

}  // namespace tandem
