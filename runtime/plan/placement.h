// Which die holds which piece of each weight.
#pragma once

#include <vector>

#include "models/spec.h"

namespace tandem {

struct Range {
  int begin = 0;
  int end = 0;
  int size() const { return end - begin; }
};

// A die's piece of a weight: these rows and columns of the tensor (of each expert), joined in order.
struct Shard {
  std::vector<Range> row_runs;
  std::vector<Range> col_runs;
  int rows = 0;
  int cols = 0;
  bool empty() const { return rows == 0 || cols == 0; }
};

// Cuts every axis of a model over a tensor-parallel group, as evenly as the quantisation blocks allow.
// A die may get nothing of a narrow axis. One die gets everything, which is the `single` scheme.
class Placement {
 public:
  Placement(const ModelSpec& spec, int dies);

  int dies() const { return dies_; }
  Range Share(AxisId axis, int die) const { return {cuts_[axis][die], cuts_[axis][die + 1]}; }
  Shard ShardOf(const Weight& weight, int die) const;

 private:
  std::vector<Range> Runs(const Extent& extent, int die) const;

  int dies_;
  std::vector<std::vector<int>> cuts_;  // [axis][dies + 1].
};

}  // namespace tandem
