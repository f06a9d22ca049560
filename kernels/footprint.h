#pragma once

#include <cstddef>
#include <vector>

#include "kernels/die_info.h"
#include "kernels/ops.h"

namespace tandem {

struct StepShape {
  int rows = 1;
  bool single_rows = true;  // If not, the rows are one run.
  double depth = 1;         // The mean number of tokens that a row attends to.
};

// What one launch has to do.
struct KernelWork {
  double weight_bytes = 0;
  double other_bytes = 0;
  double instructions = 0;  // Of whole warps.
  double flops = 0;         // Of a library's matrix product.
};

// The memory that a kind of die needs, and its work. Pure arithmetic on shapes (no pointer in an op is read),
// so a plan for a card can be made on a machine that has none.
class Footprint {
 public:
  virtual ~Footprint() = default;

  // Size of `matrix` in the backend's layout.
  virtual size_t MatrixBytes(const Matrix& matrix) const = 0;

  // What such a die would need of `op` to run it, as in "heads of at most 256", or null if it can.
  virtual const char* UnmetRequirement(const Op& /*op*/) const { return nullptr; }

  // Size of Step::scratch that is enough for `op` at up to `rows` rows.
  virtual size_t ScratchBytes(const Op& op, int rows) const = 0;

  // The launches that `op` takes on `die`. Empty: one, which does no more than the op's arithmetic.
  virtual std::vector<KernelWork> Kernels(const Op& /*op*/, const StepShape& /*step*/,
                                          const DieInfo& /*die*/) const {
    return {};
  }
};

}  // namespace tandem
