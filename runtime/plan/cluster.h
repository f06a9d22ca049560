// What changes in a plan when its dies belong to several ranks.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "runtime/plan/planner.h"

namespace tandem {

// Refuses the settings that only one process can have. `config.dies` may be auto.
absl::Status CheckSpansRanks(const RunConfig& config);

// That, and Validate as far as it goes while the dies of the other ranks are not known.
absl::Status ValidateRank(RunConfig config);

// So many machines like this one, which has one rank.
Machine ClusterOf(const Machine& machine, int ranks);

// One rank's settings, as if one process had all the dies. Its threads are then in Machine::hosts alone.
RunConfig OverAllDies(RunConfig config, const Machine& machine);

// The number of dies of each rank.
std::vector<int> DiesOfRanks(const Machine& machine);

// The size of `tp` groups that each lie within a rank: 2 if that does, or else the largest. 0 if none does.
int GroupWithinRanks(const Machine& machine);

// An exchange over the network: how long it holds a machine's link, and how much later it has arrived.
struct Crossing {
  double transfer_us;
  double latency_us;
};
Crossing MessageCrossing(const Network& network, double bytes);
Crossing AllReduceCrossing(const Network& network, double bytes, int ranks);

}  // namespace tandem
