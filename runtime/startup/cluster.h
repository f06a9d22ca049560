// How several ranks come to the same model, settings and plan. All call each of these, in this order.
#pragma once

#include <string>
#include <vector>

#include "comm/mpi/world.h"
#include "models/checkpoint.h"
#include "runtime/engine.h"
#include "runtime/startup/dies.h"

namespace tandem {

// Refuses models that differ in a setting, in a tensor's type or shape, or in one row of any tensor.
absl::Status CompareModels(World& world, const Checkpoint& checkpoint);

// Rank 0's settings, but for those that are about one machine. Refuses any other that `own` has changed.
absl::StatusOr<RunConfig> ShareConfig(World& world, const RunConfig& own);

// OpenDies for one of several ranks. Dies::machine and Dies::ranks then tell of the dies of all.
absl::StatusOr<Dies> OpenRankDies(const ModelSpec& spec, RunConfig& config, const Hooks& hooks);

absl::StatusOr<Plan> PlanRanks(const ModelSpec& spec, const RunConfig& config, const Dies& dies);

// Fills in the rates of reading that other ranks have measured.
absl::Status ShareReadRates(const Ranks& ranks, std::vector<DieUsage>& dies);

}  // namespace tandem
