// Chooses the layers whose routed experts stay in host memory.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "runtime/plan/memory.h"

namespace tandem {

// Layers that have routed experts, without the MTP block.
int MoeLayers(const ModelSpec& spec);

// So many of those, at even distances. That keeps the stages of a pipeline alike, and gives each layer's
// weights the most time to cross the bus.
std::vector<int> SpreadHostLayers(const ModelSpec& spec, int count);

// `config` has its scheme, here and below.
int HostThreadsPerDie(const RunConfig& config, const Machine& machine, int rank);

// All ranks make one plan, so it counts on the least of those.
int LeastHostThreads(const RunConfig& config, const Machine& machine);

// kResourceExhausted if the host has no room for the plan's experts.
absl::Status CheckHostMemory(const ModelSpec& spec, const Machine& machine, const MemoryPlan& plan);

// For --host-experts auto: none if the dies hold a context of `useful` tokens, and otherwise the fewest with
// which they hold `wanted` and a whole chunk; or a shorter chunk, if prompts clearly gain by that. If the
// host or the dies are too small for that, as many as leave room for `least`.
struct ContextGoals {
  int least;
  int useful;
  int wanted;
};
int ChooseHostLayers(const ModelSpec& spec, RunConfig config, const Machine& machine,
                     const std::vector<Comm>& comms, const ContextGoals& context);

}  // namespace tandem
