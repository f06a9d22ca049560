#include "runtime/execute/order.h"

#include <nlohmann/json.hpp>
#include <utility>

namespace tandem {

Payload EncodeOrder(const Order& order) {
  using nlohmann::json;
  const auto array = [](const auto& items) { return json::binary(PayloadOf(items)); };
  json steps = json::array();
  for (const StepPlan& step : order.steps) {
    json runs = json::array();
    for (const StepPlan::Run& run : step.runs)
      runs.push_back({run.sequence, run.position, array(run.tokens), array(run.pages), run.has_drafts});
    json outputs = json::array();
    for (const StepPlan::Output& output : step.outputs)
      outputs.push_back({output.row, output.candidates, array(output.adjustments)});
    steps.push_back(json::array({std::move(runs), std::move(outputs), step.hidden}));
  }
  json masks = json::array();
  for (const TokenMask* mask : order.masks) masks.push_back(mask != nullptr ? array(mask->words) : json());
  return json::to_msgpack(json::array({order.kind, std::move(steps), order.numbers, std::move(masks)}));
}

ReceivedOrder::ReceivedOrder(const Payload& payload) {
  using nlohmann::json;
  json fields = json::from_msgpack(payload);
  const auto keep = [this](json& array) -> const Payload& {
    return arrays_.emplace_back(std::move(array.get_binary()));
  };
  for (json& parts : fields[1]) {
    StepPlan& step = steps_.emplace_back();
    for (json& run : parts[0])
      step.Add({run[0], run[1], ItemsOf<Token>(keep(run[2])), ItemsOf<int32_t>(keep(run[3])), run[4]});
    for (json& output : parts[1])
      step.outputs.push_back({output[0], output[1], ItemsOf<LogitAdjustment>(keep(output[2]))});
    parts[2].get_to(step.hidden);
  }
  for (const json& mask : fields[3]) {
    mask_pointers_.push_back(mask.is_null() ? nullptr : &masks_.emplace_back());
    if (mask.is_null()) continue;
    const absl::Span<const uint32_t> words = ItemsOf<uint32_t>(mask.get_binary());
    masks_.back().words.assign(words.begin(), words.end());
  }
  order_ = {fields[0], steps_, fields[2].get<std::vector<int>>(), mask_pointers_};
}

Outputs AnsweredOutputs(const Order& order, size_t done, const Capacity& capacity) {
  if (order.kind == Order::kHead || order.kind == Order::kMasks) return order.steps[0].outputs;
  const bool has_head =
      order.kind == Order::kMtp || (order.kind == Order::kSteps && done == order.steps.size());
  return has_head ? HeadBatch(capacity, order.steps.back(), 0) : Outputs();
}

}  // namespace tandem
