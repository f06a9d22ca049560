// Which die stores, and which computes with, each piece of each weight. A scheme is only a placement.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "models/spec.h"

namespace tandem {

struct Range {
  int begin = 0;
  int end = 0;
  int size() const { return end - begin; }
};

// Two dies compute parts of each other's decode products, reading the weights where they are stored.
struct Streaming {
  double share = 0;      // Of a matrix's rows, for the helping die.
  size_t min_bytes = 0;  // An op that reads fewer weights does not repay the hand-off, and stays whole.
};

// Groups of dies form a pipeline of stages, and each group cuts its stage's layers among its dies.
//   single: one group of one.   layer: groups of one.   tp: larger groups.
//   stream: one or two groups of one, and two dies even if the second has no stage.
struct Arrangement {
  int group_size = 1;
  std::vector<int> stage_layers;  // How many layers each stage has, which may be none. The last has the head.
  std::vector<double> die_weights;  // Per die, its relative share within its group. Empty: even.
  std::optional<Streaming> streaming;
  // Ascending. Each die's share of their routed experts is stored in host memory instead.
  std::vector<int> host_layers = {};
};

// A die's piece of a weight: these rows and columns of the tensor (of each expert), joined in order.
struct Shard {
  std::vector<Range> row_runs;
  std::vector<Range> col_runs;
  int rows = 0;
  int cols = 0;
  bool empty() const { return rows == 0 || cols == 0; }
};

// Cuts every axis over the group that has its layer, as near to the dies' weights as the quantisation
// blocks allow. A die may get nothing of a narrow axis. The MTP block is not cut.
class Placement {
 public:
  Placement(const ModelSpec& spec, Arrangement arrangement);

  const Arrangement& arrangement() const { return arrangement_; }
  int stages() const { return static_cast<int>(arrangement_.stage_layers.size()); }
  int group_size() const { return arrangement_.group_size; }
  int dies() const { return arrangement_.streaming ? 2 : stages() * group_size(); }
  int StageOf(int die) const { return die / group_size(); }  // stages() for a die that only helps.
  int RankOf(int die) const { return die % group_size(); }
  Range Layers(int stage) const;

  // For a die of the stage that has the axis or the weight.
  Range Share(AxisId axis, int die) const;
  Shard ShardOf(const Weight& weight, int die) const;

 private:
  std::vector<Range> Runs(const Extent& extent, int die) const;

  Arrangement arrangement_;
  std::vector<std::vector<int>> cuts_;  // [axis][group_size + 1]; or only the end of one that is not cut.
};

}  // namespace tandem
