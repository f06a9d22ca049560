#include "runtime/plan/placement.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <string>

#include "kernels/base/arithmetic.h"

namespace tandem {
namespace {

// For each axis, the units that must stay together so that no quantisation block is cut.
std::vector<int> RequiredSteps(const ModelSpec& spec) {
  std::vector<int> steps(spec.axes.size(), 1);
  for (const Weight& weight : spec.weights) {
    const Extent& cols = weight.cols;
    if (!weight.is_matrix || cols.axis == kAbsent) continue;
    const int block = InfoOf(weight.tensor.type).block_weights;
    const int step = block / std::gcd(block, cols.width);
    const int units = spec.axes[cols.axis].units;
    // If a run ends inside a block, no cut suits all the runs.
    steps[cols.axis] = std::lcm(steps[cols.axis], units % step == 0 ? step : units);
  }
  return steps;
}

int Total(const std::vector<Range>& runs) {
  return std::accumulate(runs.begin(), runs.end(), 0, [](int sum, Range run) { return sum + run.size(); });
}

}  // namespace

Placement::Placement(const ModelSpec& spec, int dies) : dies_(dies) {
  const std::vector<int> required = RequiredSteps(spec);
  // Left-over steps go round the dies from layer to layer, which evens out their memory.
  std::map<std::string, int> next_favoured;
  for (size_t id = 0; id < spec.axes.size(); ++id) {
    const Axis& axis = spec.axes[id];
    const int preferred = std::lcm(required[id], axis.preferred_step);
    const int step = axis.units / preferred >= dies ? preferred : required[id];
    const int steps = CeilDiv(axis.units, step);
    int& favoured = next_favoured[axis.name];
    std::vector<int>& cuts = cuts_.emplace_back(1, 0);
    for (int die = 0; die < dies; ++die) {
      const bool gets_more = (die - favoured + dies) % dies < steps % dies;
      cuts.push_back(std::min(axis.units, cuts.back() + (steps / dies + (gets_more ? 1 : 0)) * step));
    }
    favoured = (favoured + steps) % dies;
  }
}

std::vector<Range> Placement::Runs(const Extent& extent, int die) const {
  if (extent.axis == kAbsent) return {{0, extent.width}};
  const Range share = Share(extent.axis, die);
  if (share.size() == 0) return {};
  const int run_length = cuts_[extent.axis].back() / extent.group * extent.width;
  const int begin = share.begin / extent.group * extent.width;
  const int end = CeilDiv(share.end, extent.group) * extent.width;
  if (end - begin == run_length) return {{0, run_length * extent.repeats}};
  std::vector<Range> runs(extent.repeats);
  for (int run = 0; run < extent.repeats; ++run)
    runs[run] = {run * run_length + begin, run * run_length + end};
  return runs;
}

Shard Placement::ShardOf(const Weight& weight, int die) const {
  Shard shard = {Runs(weight.rows, die), Runs(weight.cols, die)};
  shard.rows = Total(shard.row_runs);
  shard.cols = Total(shard.col_runs);
  return shard;
}

}  // namespace tandem
