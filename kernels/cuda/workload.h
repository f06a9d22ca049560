// The kernels that each op launches, with their bytes and instructions, for the cost model.
#pragma once

#include <vector>

#include "kernels/footprint.h"

namespace tandem::cuda {

std::vector<KernelWork> WorkloadOf(const Op& op, const StepShape& step, const DieInfo& die);

}  // namespace tandem::cuda
