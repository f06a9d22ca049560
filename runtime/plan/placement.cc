#include "runtime/plan/placement.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <string>
#include <utility>

#include "kernels/base/arithmetic.h"
#include "kernels/cuda/layout.h"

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

// Shares out `steps` by `weights`. What is left after rounding down goes to those that are owed most.
std::vector<int> Apportion(int steps, const std::vector<double>& weights, std::vector<double>& owed) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  owed.resize(weights.size());
  std::vector<int> shares(weights.size());
  int left = steps;
  for (size_t rank = 0; rank < weights.size(); ++rank) {
    const double due = steps * weights[rank] / total;
    shares[rank] = static_cast<int>(due);
    owed[rank] += due - shares[rank];
    left -= shares[rank];
  }
  std::vector<int> order(weights.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return owed[a] > owed[b]; });
  for (int i = 0; i < left; ++i) {
    ++shares[order[i]];
    --owed[order[i]];
  }
  return shares;
}

// The axes along which each unit is one column of a matrix: feed-forward channels.
std::vector<bool> AreColumns(const ModelSpec& spec) {
  std::vector<bool> are(spec.axes.size());
  for (const Weight& weight : spec.weights) {
    if (weight.is_matrix && weight.cols.axis != kAbsent && weight.cols.width == 1)
      are[weight.cols.axis] = true;
  }
  return are;
}

// A GPU pads each die's columns to whole slabs. Whether the nearest cut of `cols` adds slabs, and leaves over
// a tenth of padding. Up to two slabs always get that cut: whole, they would leave all other dies idle.
bool WastesSlabs(int cols, int step, const std::vector<double>& weights) {
  const int fewest = CeilDiv(cols, cuda::kSlabCols);
  if (fewest <= 2 || cuda::kSlabCols % step != 0) return false;
  std::vector<double> owed;
  int slabs = 0;
  for (const int steps : Apportion(CeilDiv(cols, step), weights, owed))
    slabs += CeilDiv(steps * step, cuda::kSlabCols);
  return slabs > fewest && slabs * cuda::kSlabCols > cols + cols / 10;
}

// As Apportion, in the fewest slabs. The padding shortens the largest shares, for which the other dies wait.
std::vector<int> ApportionSlabs(int steps, int steps_per_slab, const std::vector<double>& weights,
                                std::vector<double>& owed) {
  std::vector<int> shares = Apportion(CeilDiv(steps, steps_per_slab), weights, owed);
  for (int& share : shares) share *= steps_per_slab;
  for (int padding = RoundUp(steps, steps_per_slab) - steps; padding > 0; --padding)
    --*std::max_element(shares.begin(), shares.end());
  return shares;
}

// For the axis of each dense block that runs beside experts, those.
std::map<AxisId, const Moe*> ExpertsBeside(const ModelSpec& spec) {
  std::map<AxisId, const Moe*> beside;
  for (const Layer& layer : spec.layers) {
    if (const auto* both = std::get_if<DenseAndMoe>(&layer.ffn))
      beside[spec.weights[both->dense.down].cols.axis] = &both->moe;
  }
  return beside;
}

// Weights for the shares of a dense block's channels, which make up for uneven `cuts` of the experts'
// channels.
std::vector<double> EvenOut(std::vector<double> weights, int channels, const std::vector<int>& cuts,
                            int used) {
  const double each = (channels + used * cuts.back()) / std::accumulate(weights.begin(), weights.end(), 0.0);
  for (size_t rank = 0; rank < weights.size(); ++rank)
    weights[rank] = std::max(0.0, each * weights[rank] - used * (cuts[rank + 1] - cuts[rank]));
  return weights;
}

int Total(const std::vector<Range>& runs) {
  return std::accumulate(runs.begin(), runs.end(), 0, [](int sum, Range run) { return sum + run.size(); });
}

}  // namespace

Placement::Placement(const ModelSpec& spec, Arrangement arrangement) : arrangement_(std::move(arrangement)) {
  const std::vector<int> required = RequiredSteps(spec);
  const std::vector<bool> are_columns = AreColumns(spec);
  const int ranks = group_size();
  std::vector<int> stage_of_layer;
  for (int stage = 0; stage < stages(); ++stage) stage_of_layer.resize(Layers(stage).end, stage);

  // What a die is owed from rounding carries over to the same axis of the next layer, which evens out memory.
  std::map<std::pair<int, std::string>, std::vector<double>> owed_by_axis;
  const std::map<AxisId, const Moe*> beside = ExpertsBeside(spec);
  std::vector<AxisId> order(spec.axes.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_partition(order.begin(), order.end(), [&](AxisId id) { return beside.count(id) == 0; });
  cuts_.resize(spec.axes.size());
  for (const AxisId id : order) {
    const Axis& axis = spec.axes[id];
    if (axis.layer == static_cast<int>(spec.layers.size())) {
      cuts_[id] = {axis.units};
      continue;
    }
    const int stage = axis.layer == kAbsent ? stages() - 1 : stage_of_layer[axis.layer];
    const int preferred = std::lcm(required[id], axis.preferred_step);
    const int step = axis.units / preferred >= ranks ? preferred : required[id];
    std::vector<double> weights(ranks, 1);
    if (!arrangement_.die_weights.empty()) {
      std::copy_n(&arrangement_.die_weights[static_cast<size_t>(stage) * ranks], ranks, weights.begin());
    }
    if (const auto found = beside.find(id); found != beside.end()) {
      const Moe& moe = *found->second;
      weights = EvenOut(weights, axis.units, cuts_[spec.weights[moe.experts.down].cols.axis], moe.used);
    }
    const int steps = CeilDiv(axis.units, step);
    std::vector<double>& owed = owed_by_axis[{stage, axis.name}];
    const std::vector<int> shares = are_columns[id] && WastesSlabs(axis.units, step, weights)
                                        ? ApportionSlabs(steps, cuda::kSlabCols / step, weights, owed)
                                        : Apportion(steps, weights, owed);
    std::vector<int>& cuts = cuts_[id] = {0};
    for (const int share : shares) cuts.push_back(std::min(axis.units, cuts.back() + share * step));
  }
}

Range Placement::Layers(int stage) const {
  const std::vector<int>& counts = arrangement_.stage_layers;
  if (stage >= stages()) return {};
  const int begin = std::accumulate(counts.begin(), counts.begin() + stage, 0);
  return {begin, begin + counts[stage]};
}

Range Placement::Share(AxisId axis, int die) const {
  const std::vector<int>& cuts = cuts_[axis];
  return cuts.size() == 1 ? Range{0, cuts[0]} : Range{cuts[RankOf(die)], cuts[RankOf(die) + 1]};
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
