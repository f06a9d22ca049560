// The life of every rank but the first, once its dies are ready.
#pragma once

#include "runtime/execute/die_group.h"

namespace tandem {

// Runs rank 0's orders on `dies` until its engine ends.
absl::Status FollowOrders(DieGroup& dies);

}  // namespace tandem
