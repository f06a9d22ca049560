// Which die holds which part of each weight. No test here touches a device.
#include "runtime/plan/placement.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "runtime/plan/lower.h"
#include "runtime/plan/profiles.h"
#include "tests/runtime/planned_models.h"
#include "tests/support/status_matchers.h"

namespace tandem {
namespace {

using testing::ElementsAre;

Arrangement RandomArrangement(const ModelSpec& spec, std::mt19937& random) {
  Arrangement arrangement;
  arrangement.group_size = 1 + static_cast<int>(random() % 8);
  arrangement.stage_layers.resize(1 + random() % (16 / arrangement.group_size));
  for (size_t layer = 0; layer < spec.layers.size(); ++layer)
    ++arrangement.stage_layers[random() % arrangement.stage_layers.size()];
  if (random() % 2 == 0)
    arrangement.die_weights.resize(arrangement.stage_layers.size() * arrangement.group_size);
  for (double& weight : arrangement.die_weights) weight = static_cast<double>(1 + random() % 9);
  return arrangement;
}

int FirstDieOf(const Placement& placement, const Axis& axis) {
  int stage = axis.layer == kAbsent ? placement.stages() - 1 : 0;
  while (axis.layer >= placement.Layers(stage).end) ++stage;
  return stage * placement.group_size();
}

// A trace adds up its times by those layers.
TEST(PlacementTest, OpsAreLabelledWithLayersOfTheModelEvenInEmptyStages) {
  std::mt19937 random(2);
  for (const ModelSpec& spec : absl::MakeSpan(OddModels()).subspan(1)) {
    for (int trial = 0; trial < 10; ++trial) {
      const Placement placement(spec, RandomArrangement(spec, random));
      const Capacity least = {/*context=*/1, /*sequences=*/1, /*chunk=*/1};
      for (const Program& program : Lower(spec, placement, least, *K80Machine({0}).footprint)) {
        for (const Label& label : program.decode_labels)
          ASSERT_LT(label.layer, static_cast<int>(spec.layers.size()));
      }
    }
  }
}

TEST(PlacementTest, SharesCoverEachWeightOnceAndEndOnBlockEdges) {
  std::mt19937 random(1);
  for (const ModelSpec& spec : OddModels()) {
    for (int trial = 0; trial < (&spec == OddModels().data() ? 2 : 20); ++trial) {
      const Placement placement(spec, RandomArrangement(spec, random));
      for (const Weight& weight : spec.weights) {
        const bool in_split = weight.cols.axis != kAbsent;
        const Extent& extent = in_split ? weight.cols : weight.rows;
        if (extent.axis == kAbsent) continue;
        const int block = in_split && weight.is_matrix ? InfoOf(weight.tensor.type).block_weights : 1;
        const int first = FirstDieOf(placement, spec.axes[extent.axis]);
        std::vector<int> holders(in_split ? weight.tensor.cols : weight.tensor.rows);
        for (int die = first; die < first + placement.group_size(); ++die) {
          const Shard shard = placement.ShardOf(weight, die);
          for (const Range run : in_split ? shard.col_runs : shard.row_runs) {
            ASSERT_TRUE(run.begin % block == 0 && run.end % block == 0) << weight.tensor.name;
            for (int i = run.begin; i < run.end; ++i) ++holders.at(i);
          }
        }
        // Only a KV head can be on several dies: on each that has one of its query heads.
        const auto [least, most] = std::minmax_element(holders.begin(), holders.end());
        ASSERT_TRUE(*least >= 1 && *most <= extent.group) << weight.tensor.name << " in trial " << trial;
      }
    }
  }
}

TEST(PlacementTest, ADenseBlockMakesUpForUnevenSharesOfTheExpertsBesideIt) {
  ModelSpec spec;
  spec.axes = {{"ffn", 2112, 32, 0}, {"ffn_exps", 704, 32, 0}};
  for (const AxisId axis : {0, 1})
    spec.weights.push_back({{}, {kAbsent, 2816}, {axis, 1}, /*is_matrix=*/true});
  DenseAndMoe both;
  both.dense.down = 0;
  both.moe.experts.down = 1;
  both.moe.used = 8;
  spec.layers.emplace_back().ffn = both;
  const Placement placement(spec, {2, {1}, {}, {}});
  const auto channels = [&](int axis, int die) { return placement.Share(axis, die).size(); };
  EXPECT_THAT((std::vector{channels(1, 0), channels(1, 1)}), ElementsAre(448, 256));
  EXPECT_THAT((std::vector{channels(0, 0), channels(0, 1)}), ElementsAre(256, 1856));
}

TEST(PlacementTest, OverManyLayersSharesFollowTheWeights) {
  const ModelSpec& spec = FullSize();
  std::mt19937 random(2);
  for (int trial = 0; trial < 12; ++trial) {
    std::vector<double> weights(2 + trial % 4, 1);
    for (double& weight : weights) weight += trial < 4 ? 0 : static_cast<double>(random() % 3);
    const Placement placement(spec, {static_cast<int>(weights.size()), {kSynthLayers}, weights, {}});
    std::vector<double> held(weights.size());
    double total = 0;
    for (const Weight& weight : spec.weights) {
      if (weight.rows.axis == kAbsent && weight.cols.axis == kAbsent) continue;
      total += static_cast<double>(weight.tensor.bytes());
      for (int die = 0; die < placement.dies(); ++die) {
        const Shard shard = placement.ShardOf(weight, die);
        held[die] +=
            static_cast<double>(RowBytes(weight.tensor.type, shard.cols) * shard.rows * weight.tensor.count);
      }
    }
    // The experts of one layer, which cut only in halves, are 2.3% of the model.
    for (size_t die = 0; die < held.size(); ++die) {
      EXPECT_NEAR(held[die] / total, weights[die] / std::accumulate(weights.begin(), weights.end(), 0.0),
                  0.012)
          << trial;
    }
  }
}

}  // namespace
}  // namespace tandem
