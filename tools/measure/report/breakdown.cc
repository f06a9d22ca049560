#include "tools/measure/report/breakdown.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "tools/measure/report/statistics.h"

namespace tandem {

using Json = nlohmann::ordered_json;

double RoundPart(double ms) { return std::floor(std::max(ms, 0.0) * 1e4) / 1e4; }

double RoundWhole(double ms) { return std::ceil(ms * 1e4) / 1e4; }

Json& LaneIn(Json& owner, size_t lane, size_t dies) {
  return lane < dies ? owner["dies"].emplace_back() : owner["host"];
}

void Breakdown::Add(const StepTrace& step) {
  if (step.dies.empty()) return;
  ++steps_;
  ms_ += step.ms;
  dies_ = step.dies.size();
  sums_.resize(step.lanes());
  kind_steps_.resize(step.lanes());
  for (size_t index = 0; index < sums_.size(); ++index) {
    const DieTrace& die = step.lane(index);
    DieTrace& sum = sums_[index];
    sum.compute_ms += die.compute_ms;
    sum.transfer_ms += die.transfer_ms;
    sum.wait_ms += die.wait_ms;
    sum.barriers = die.barriers;  // Counts are those of the latest step: sums of them could overflow.
    sum.barrier_ms += die.barrier_ms;
    for (int kind = 0; kind < kOpKinds; ++kind) {
      const OpCost& cost = die.by_kind[kind];
      OpCost& total = sum.by_kind[kind];
      total = {cost.count > 0 ? cost.count : total.count, total.ms + cost.ms,
               total.weight_bytes + cost.weight_bytes};
      kind_steps_[index][kind].with_op += cost.count > 0 ? 1 : 0;
      kind_steps_[index][kind].with_bytes += cost.weight_bytes > 0 ? 1 : 0;
    }
    sum.by_layer.resize(std::max(sum.by_layer.size(), die.by_layer.size()));
    for (size_t layer = 0; layer < die.by_layer.size(); ++layer)
      sum.by_layer[layer].ms += die.by_layer[layer].ms;
  }
}

double Breakdown::TransferMs() const {
  double ms = 0;
  for (const DieTrace& sum : sums_) ms += sum.transfer_ms / steps_;
  return ms;
}

void Breakdown::WriteTo(Json& owner) const {
  if (steps_ == 0) return;
  const auto mean = [&](double sum) { return RoundPart(sum / steps_); };
  Json& breakdown = owner["breakdown"] = {{"tokens", steps_}, {"ms", RoundWhole(ms_ / steps_)}};
  for (size_t lane = 0; lane < sums_.size(); ++lane) {
    const DieTrace& sum = sums_[lane];
    Json ops = Json::array();
    for (int kind = 0; kind < kOpKinds; ++kind) {
      const OpCost& cost = sum.by_kind[kind];
      if (cost.count == 0 && cost.ms == 0) continue;
      ops.push_back({{"name", kOpKindNames[kind]}, {"count", cost.count}, {"ms", mean(cost.ms)}});
      const KindSteps& steps = kind_steps_[lane][kind];
      if (steps.with_bytes > 0)
        ops.back()["bytes"] = cost.weight_bytes / steps.with_bytes * steps.with_op / steps_;
    }
    std::vector<double> layers;
    for (const OpCost& layer : sum.by_layer) layers.push_back(mean(layer.ms));
    LaneIn(breakdown, lane, dies_) = {{"compute_ms", mean(sum.compute_ms)},
                                      {"transfer_ms", mean(sum.transfer_ms)},
                                      {"wait_ms", mean(sum.wait_ms)},
                                      {"barriers", sum.barriers},
                                      {"barrier_ms", mean(sum.barrier_ms)},
                                      {"ops", std::move(ops)},
                                      {"layers_ms", layers}};
  }
}

void WriteLatency(const std::vector<double>& token_ms, const char* median_name, Json& owner) {
  owner[median_name] = Percentile(token_ms, 50);
  owner["p90_ms"] = Percentile(token_ms, 90);
  owner["p99_ms"] = Percentile(token_ms, 99);
  owner["max_ms"] = Percentile(token_ms, 100);
  owner["tokens_per_s"] = 1000 / Mean(token_ms);
}

}  // namespace tandem
