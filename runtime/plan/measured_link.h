#pragma once

#include <cstddef>
#include <map>
#include <optional>

#include "comm/link.h"

namespace tandem {

// What `tandem probe` found between two dies. Predictions assume whatever is missing.
struct MeasuredLink {
  static constexpr size_t kBarrierBytes = 8192;

  std::map<Comm, double> barrier_us;      // An all-reduce of kBarrierBytes, their transfer included.
  std::optional<double> copy_gb_per_s;    // A large copy, one way.
  std::optional<double> remote_gb_per_s;  // A matvec on the other die's weights.
};

}  // namespace tandem
