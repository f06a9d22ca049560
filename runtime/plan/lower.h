// The forward pass: turns a model's layers into one die's ops. It touches no device.
#pragma once

#include <vector>

#include "kernels/footprint.h"
#include "runtime/plan/program.h"

namespace tandem {

// Lays the buffers out from `addresses`. Called without any, it gives the same Program::bytes, which is
// how the caller learns what to allocate.
Program Lower(const ModelSpec& spec, const Placement& placement, int die, const Capacity& capacity,
              const Footprint& footprint, const Regions<std::byte*>& addresses = {});

// Folds each all-reduce into the op that produces its input, where there is one.
std::vector<Op> FoldExchanges(const std::vector<Op>& ops);

// Whether the die waits for the others in this op.
bool IsBarrier(const Op& op);

}  // namespace tandem
