// Sizes the context and the prompt chunk to the dies' memory, before anything is allocated.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "runtime/plan/program.h"

namespace tandem {

struct DieBudget {
  DieInfo info;
  const Footprint* footprint = nullptr;
};

// Keeps what `config` fixes and picks the rest. If that cannot fit, the error gives the bytes needed
// and the largest context that would fit.
absl::StatusOr<Capacity> FitCapacity(const ModelSpec& spec, const Placement& placement,
                                     const RunConfig& config, const std::vector<DieBudget>& dies);

}  // namespace tandem
