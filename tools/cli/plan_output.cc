#include "tools/cli/plan_output.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "runtime/plan/cost.h"
#include "tools/measure/report/provenance.h"

namespace tandem {
namespace {

double MiB(size_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

// As "0-19+head", or "helps" for a die that has no stage.
std::string DescribeLayers(const Placement& placement, int die) {
  const int stage = placement.StageOf(die);
  if (stage == placement.stages()) return "helps";
  const Range layers = placement.Layers(stage);
  const bool head = stage == placement.stages() - 1;
  if (layers.size() == 0) return head ? "head" : "none";
  return absl::StrCat(layers.begin, layers.size() > 1 ? absl::StrCat("-", layers.end - 1) : "",
                      head ? "+head" : "");
}

std::string MemoryTable(const Plan& plan, const Machine& machine, const Placement& placement) {
  int width = 0;
  for (const DieInfo& die : machine.dies) width = std::max(width, static_cast<int>(die.name.size()));
  std::string text = absl::StrFormat("%-*s  %-11s %9s %9s %8s %7s %7s %9s %9s\n", width, "MiB", "layers",
                                     "weights", "caches", "work", "link", "driver", "total", "capacity");
  for (int index = 0; index < placement.dies(); ++index) {
    const DiePlan& die = plan.dies[index];
    absl::StrAppendFormat(&text, "%-*s  %-11s %9.1f %9.1f %8.1f %7.1f %7.1f %9.1f %9.1f", width,
                          machine.dies[index].name, DescribeLayers(placement, index), MiB(die.weight_bytes),
                          MiB(die.cache_bytes), MiB(die.work_bytes), MiB(die.link_bytes),
                          MiB(die.overhead_bytes), MiB(die.total_bytes), MiB(die.capacity_bytes));
    if (die.paged_bytes > 0)
      absl::StrAppendFormat(&text, "  (%.1f of the weights stay on the host)", MiB(die.paged_bytes));
    text += die.total_bytes > die.capacity_bytes ? "  too large\n" : "\n";
  }
  return text;
}

std::string DescribeSplit(const Plan& plan) {
  const Arrangement& arrangement = plan.arrangement;
  if (arrangement.group_size > 1) {
    return absl::StrFormat("Each layer is cut %s over a group of %d dies.\n",
                           arrangement.die_weights.empty() ? "evenly" : "by free memory",
                           arrangement.group_size);
  }
  if (!arrangement.streaming) return "";
  std::string text = absl::StrFormat("In decode, the helping die computes %.3g%% of the rows",
                                     100 * arrangement.streaming->share);
  if (plan.config.stream_share) return text + ".\n";
  return text + absl::StrFormat(" of ops that read %.2f MiB or more. A run measures both.\n",
                                MiB(arrangement.streaming->min_bytes));
}

std::string DescribeHost(const Plan& plan) {
  const size_t layers = plan.arrangement.host_layers.size();
  if (layers == 0) return "";
  return absl::StrFormat(
      "The routed experts of %d layer%s stay in host memory: %.1f MiB, of which a token reads %.1f.\n",
      layers, layers == 1 ? "" : "s", MiB(HostBytes(plan.dies)), MiB(plan.host_bytes_per_token));
}

// The sizes of step whose cost is predicted.
std::vector<int> VerifyTokens(const Plan& plan) {
  const int most = std::min(plan.capacity.step_rows(), kMaxBatchRows);
  if (!plan.config.drafts() || most < 2) return {};
  if (plan.config.draft_tokens > 0) return {std::min(plan.config.draft_tokens + 1, most)};
  if (most == 2) return {2};
  return {2, std::min(4, most)};
}

}  // namespace

EngineInfo PlanOutput::AsEngineInfo() const {
  EngineInfo info;
  info.config = plan.config;
  info.ranks = machine.ranks();
  for (size_t index = 0; index < plan.dies.size(); ++index) {
    const DiePlan& die = plan.dies[index];
    info.dies.push_back({machine.dies[index], die.weight_bytes, die.cache_bytes,
                         die.work_bytes + die.link_bytes, die.total_bytes});
    if (info.ranks > 1) info.dies.back().rank = machine.rank_of_die[index];
  }
  info.bytes_per_token = plan.bytes_per_token;
  info.stream = {plan.remote_bytes_per_token, plan.handoffs_per_token};
  return info;
}

std::string PlanOutput::Text() const {
  const RunConfig& config = plan.config;
  const EngineInfo info = AsEngineInfo();
  std::string text = absl::StrFormat("%s, for %d tokens of context in chunks of %d\n%s", DescribeDies(info),
                                     config.context, config.chunk, DescribeSplit(plan) + DescribeHost(plan));
  if (plan.arrangement.streaming) {
    absl::StrAppendFormat(&text, "So %.1f%% of a token's weight bytes cross the link, in %d hand-off%s.\n",
                          100 * info.remote_share(), plan.handoffs_per_token,
                          plan.handoffs_per_token == 1 ? "" : "s");
  }
  absl::StrAppend(&text, "\n", MemoryTable(plan, machine, Placement(spec, plan.arrangement)), "\n");
  absl::StrAppendFormat(&text, "%s A token reads %.1f MiB of weights and passes %d barrier%s.\n\n",
                        plan.fit.ok() ? "The model fits." : "The model does not fit.",
                        MiB(plan.bytes_per_token), plan.barriers_per_token,
                        plan.barriers_per_token == 1 ? "" : "s");
  absl::StrAppend(&text, "Prediction", plan.fit.ok() ? "" : " if it did", ", not a measurement:\n");
  for (const int depth : depths) {
    const Speed speed = PredictAtDepth(spec, machine, plan, depth);
    absl::StrAppendFormat(&text,
                          "  decode   %.2f ms per token (%.1f tok/s) at depth %d\n"
                          "  prefill  %.0f tok/s for a prompt of %d tokens at depth %d\n",
                          speed.token_ms, 1000 / speed.token_ms, depth, speed.prefill_tokens_per_s,
                          std::min(kPredictedPromptTokens, config.context), depth);
    for (const int tokens : VerifyTokens(plan)) {
      const VerifyCost cost = PredictVerify(spec, machine, plan, depth, tokens);
      absl::StrAppendFormat(
          &text, "  %-8s %.2f ms for a token and %d draft%s; %s\n",
          config.draft == Draft::kMtp ? "round" : "verify", cost.ms, tokens - 1, tokens == 2 ? "" : "s",
          cost.break_even ? absl::StrFormat("breaks even at %.0f%% acceptance", 100 * *cost.break_even)
                          : "slower than plain steps at any acceptance");
    }
  }
  text += "It assumes that\n";
  for (const std::string& line : assumptions) absl::StrAppend(&text, "  - ", line, "\n");
  return text;
}

void PlanOutput::AddTo(nlohmann::ordered_json& report) const {
  const Placement placement(spec, plan.arrangement);
  for (int index = 0; index < placement.dies(); ++index) {
    const DiePlan& planned = plan.dies[index];
    const Range layers = placement.Layers(placement.StageOf(index));
    nlohmann::ordered_json& die = report["dies"][index];
    die["link_bytes"] = planned.link_bytes;
    die["overhead_bytes"] = planned.overhead_bytes;
    die["paged_bytes"] = planned.paged_bytes;
    die["host_bytes"] = planned.host_bytes;
    die["capacity_bytes"] = planned.capacity_bytes;
    die["first_layer"] = layers.begin;
    die["layers"] = layers.size();
  }
  if (machine.ranks() > 1) {
    report["network"] = {{"gbit_per_s", machine.network.gbit_per_s},
                         {"latency_us", machine.network.latency_us}};
  }
  report["fits"] = plan.fit.ok();
  if (!plan.fit.ok()) report["reason"] = std::string{plan.fit.message()};
  report["choices"] = plan.choices;
  report["comms"] = nlohmann::ordered_json::array();
  for (const Comm comm : plan.comms) report["comms"].push_back(ToString(comm));
  if (const auto& streaming = plan.arrangement.streaming) {
    report["streaming"] = {{"share", streaming->share}, {"min_bytes", streaming->min_bytes}};
    report["remote_share"] = AsEngineInfo().remote_share();
    report["handoffs"] = plan.handoffs_per_token;
  }
  report["bytes_per_token"] = plan.bytes_per_token;
  report["host_bytes"] = HostBytes(plan.dies);
  report["host_bytes_per_token"] = plan.host_bytes_per_token;
  report["kernels_per_token"] = plan.kernels_per_token;
  report["barriers_per_token"] = plan.barriers_per_token;
  report["predicted_ms"] = plan.predicted_ms;
  report["predicted_prefill_tokens_per_s"] = plan.predicted_prefill_tokens_per_s;
  for (const int depth : depths) {
    const Speed speed = PredictAtDepth(spec, machine, plan, depth);
    report["predictions"].push_back({{"depth", depth},
                                     {"predicted_ms", speed.token_ms},
                                     {"predicted_prefill_tokens_per_s", speed.prefill_tokens_per_s}});
    for (const int tokens : VerifyTokens(plan)) {
      const VerifyCost cost = PredictVerify(spec, machine, plan, depth, tokens);
      nlohmann::ordered_json step = {{"tokens", tokens}, {"predicted_ms", cost.ms}};
      if (cost.break_even) step["break_even_acceptance"] = *cost.break_even;
      report["predictions"].back()["verify"].push_back(std::move(step));
    }
  }
  report["assumptions"] = assumptions;
}

}  // namespace tandem
