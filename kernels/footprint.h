#pragma once

#include <cstddef>

#include "kernels/ops.h"

namespace tandem {

// The memory that a kind of die needs. Pure arithmetic on shapes (no pointer in an op is read), so a
// plan for a card can be made on a machine that has none.
class Footprint {
 public:
  virtual ~Footprint() = default;

  // Size of `matrix` in the backend's layout.
  virtual size_t MatrixBytes(const Matrix& matrix) const = 0;

  // What such a die would need of `op` to run it, as in "heads of at most 256", or null if it can.
  virtual const char* Lack(const Op& /*op*/) const { return nullptr; }

  // Size of Step::scratch that is enough for `op` at up to `rows` rows.
  virtual size_t ScratchBytes(const Op& op, Phase phase, int rows) const = 0;
};

}  // namespace tandem
