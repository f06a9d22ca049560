// Rank 0's view of the dies of all ranks.
#pragma once

#include <memory>

#include "runtime/execute/die_group.h"

namespace tandem {

// Runs each call on `own`, and has the other ranks, which are in FollowOrders, do the same.
std::unique_ptr<StepRunner> LeadRanks(std::unique_ptr<DieGroup> own);

}  // namespace tandem
