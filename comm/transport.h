#pragma once

#include <cstddef>

#include "absl/status/status.h"
#include "kernels/ops.h"

namespace tandem {

// One die's end of the link between the dies of a tensor-parallel group. Used by that die's thread,
// except for Abort. Every die makes the same exchanges in the same order.
class Transport {
 public:
  virtual ~Transport() = default;

  // Queues the sum behind the die's other work.
  virtual absl::Status AllReduce(const AllReduceOp& op, const Step& step) = 0;

  // Whether the die's kernels can do a one-row exchange themselves (ProjectOp::barrier).
  virtual bool folds_into_kernels() const { return false; }

  // Device memory that this end holds.
  virtual size_t device_bytes() const { return 0; }

  // An error if an exchange has timed out or was aborted. Errors are final.
  virtual absl::Status Health() = 0;

  // Ends this end's waits, now and later, because another die has failed. Safe from any thread.
  virtual void Abort() = 0;
};

}  // namespace tandem
