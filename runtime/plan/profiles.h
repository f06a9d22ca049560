// Cards that can be planned for without being there.
#pragma once

#include <vector>

#include "runtime/plan/planner.h"

namespace tandem {

// Idle Tesla K80 dies with these ordinals, with ECC on and working peer access. The rates are assumed.
Machine K80Machine(const std::vector<int>& devices);

}  // namespace tandem
