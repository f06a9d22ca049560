// tandem plan: how a model would lie on its dies, what that takes, and how fast it is predicted to be.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status.h"
#include "kernels/base/watchdog.h"
#include "runtime/dies.h"
#include "runtime/plan/cost.h"
#include "runtime/plan/profiles.h"
#include "tools/commands/command.h"
#include "tools/commands/destination.h"
#include "tools/commands/model_flags.h"
#include "tools/probe/saved_probe.h"
#include "tools/report/provenance.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

double MiB(size_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

// What an engine with this plan would say of itself.
EngineInfo AsEngineInfo(const Plan& plan, const Machine& machine) {
  EngineInfo info;
  info.config = plan.config;
  for (size_t index = 0; index < plan.dies.size(); ++index) {
    const DiePlan& die = plan.dies[index];
    info.dies.push_back({machine.dies[index], die.weight_bytes, die.cache_bytes,
                         die.work_bytes + die.link_bytes, die.total_bytes});
  }
  return info;
}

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

std::string Describe(const Plan& plan, const Machine& machine, const Placement& placement,
                     const std::vector<std::string>& assumptions) {
  const RunConfig& config = plan.config;
  std::string text = absl::StrFormat("%s, for %d tokens of context in chunks of %d\n%s\n%s\n",
                                     DescribeDies(AsEngineInfo(plan, machine)), config.context, config.chunk,
                                     DescribeSplit(plan), MemoryTable(plan, machine, placement));
  absl::StrAppendFormat(&text, "%s A token reads %.1f MiB of weights and passes %d barrier%s.\n\n",
                        plan.fit.ok() ? "The model fits." : "The model does not fit.",
                        MiB(plan.bytes_per_token), plan.barriers_per_token,
                        plan.barriers_per_token == 1 ? "" : "s");
  absl::StrAppendFormat(&text,
                        "Prediction%s, not a measurement:\n"
                        "  decode   %.2f ms per token (%.1f tok/s) at depth 0\n"
                        "  prefill  %.0f tok/s for a prompt of %d tokens\n"
                        "It assumes that\n",
                        plan.fit.ok() ? "" : " if it did", plan.predicted_ms, 1000 / plan.predicted_ms,
                        plan.predicted_prefill_tokens_per_s,
                        std::min(kPredictedPromptTokens, config.context));
  for (const std::string& line : assumptions) absl::StrAppend(&text, "  - ", line, "\n");
  return text;
}

void AddPlan(const Plan& plan, const Placement& placement, Json& report) {
  for (int index = 0; index < placement.dies(); ++index) {
    const DiePlan& planned = plan.dies[index];
    const Range layers = placement.Layers(placement.StageOf(index));
    Json& die = report["dies"][index];
    die["link_bytes"] = planned.link_bytes;
    die["overhead_bytes"] = planned.overhead_bytes;
    die["paged_bytes"] = planned.paged_bytes;
    die["capacity_bytes"] = planned.capacity_bytes;
    die["first_layer"] = layers.begin;
    die["layers"] = layers.size();
  }
  report["fits"] = plan.fit.ok();
  if (!plan.fit.ok()) report["reason"] = std::string{plan.fit.message()};
  report["choices"] = plan.choices;
  report["comms"] = Json::array();
  for (const Comm comm : plan.comms) report["comms"].push_back(ToString(comm));
  if (const auto& streaming = plan.arrangement.streaming) {
    report["streaming"] = {{"share", streaming->share}, {"min_bytes", streaming->min_bytes}};
  }
  report["bytes_per_token"] = plan.bytes_per_token;
  report["kernels_per_token"] = plan.kernels_per_token;
  report["barriers_per_token"] = plan.barriers_per_token;
  report["predicted_ms"] = plan.predicted_ms;
  report["predicted_prefill_tokens_per_s"] = plan.predicted_prefill_tokens_per_s;
}

class PlanCommand final : public Command {
 public:
  About about() const override {
    return {"plan",
            "Show the split, the memory per die and the predicted speed, without loading the model",
            {"tandem plan model.gguf", "tandem plan model.gguf --profile k80 --scheme layer --ctx 32768",
             "tandem plan model.gguf --profile k80 --dies cuda:0,1,2,3 --kv q8_0 --json plan.json",
             "tandem plan model.gguf --probe probe.json"}};
  }

  void Declare(Flags& flags) override {
    flags.Custom(
        "--profile", "k80", "Plan for Tesla K80 dies, on any machine: two, or those of --dies",
        [this](std::string_view value) {
          k80_ = absl::AsciiStrToLower(std::string(value)) == "k80";
          if (k80_) return absl::OkStatus();
          return UsageError(absl::StrCat("--profile cannot be '", std::string(value), "'; give k80"));
        });
    flags.Path("--probe", "Predict from what `tandem probe --json` measured; by default, for its dies",
               &probe_path_);
    flags.Integer("--parallel", "Sequences at once. Default: 1", 1, RunConfig::kMaxSequences,
                  &model_.config.sequences);
    flags.Path("--json", "Save the plan; - prints it in place of the table", &json_path_);
    model_.Declare(flags);
  }

  absl::Status Run() override {
    if (k80_) RETURN_IF_ERROR(NameProfileDies());
    if (!probe_path_.empty()) RETURN_IF_ERROR(ReadProbe());
    if (!model_.chat_template.empty()) spdlog::warn("--chat-template has no effect on plan");
    ASSIGN_OR_RETURN(const Checkpoint checkpoint, model_.Open());
    ASSIGN_OR_RETURN(Destination json, Destination::Open(json_path_, {model_.model, probe_path_}));
    ASSIGN_OR_RETURN(const ModelSpec spec, DescribeModel(checkpoint));
    std::optional<Watchdog> closing;
    Dies dies;
    const absl::Cleanup guard = [&] {
      closing.emplace(absl::Minutes(1), "closing the dies", Watchdog::kDriverHung);
    };
    if (k80_) {
      dies.machine = K80Machine(model_.config.dies.devices);
    } else if (ForProbedGpus()) {
      dies.machine = probe_->Gpus();
    } else {
      ASSIGN_OR_RETURN(dies, OpenDies(spec, model_.config));
    }
    std::vector<std::string> assumptions;
    if (probe_) {
      ASSIGN_OR_RETURN(assumptions.emplace_back(), ApplyProbe(dies.machine));
    }
    ASSIGN_OR_RETURN(const Plan plan, MakePlan(spec, model_.config, dies.machine));
    for (const std::string& choice : plan.choices) spdlog::info("auto: {}", choice);

    const Placement placement(spec, plan.arrangement);
    Json report = StartReport("tandem.plan", model_.model, checkpoint, AsEngineInfo(plan, dies.machine));
    if (k80_) report["hardware"]["profile"] = "k80";
    if (probe_) report["probe"] = probe_path_;
    AddPlan(plan, placement, report);
    for (std::string& line : Assumptions(dies.machine, plan)) assumptions.push_back(std::move(line));
    report["assumptions"] = assumptions;
    RETURN_IF_ERROR(json.PrintBeside(Describe(plan, dies.machine, placement, assumptions)));
    RETURN_IF_ERROR(json.Write(ReportText(report)));
    RETURN_IF_ERROR(json.Commit());
    return plan.fit;
  }

 private:
  absl::Status NameProfileDies() {
    DieSelection& dies = model_.config.dies;
    if (!dies.kind) {
      dies.kind = DieKind::kCuda;
      dies.devices = {0, 1};
      spdlog::info("auto: --dies cuda:0,1 (the two dies of one K80)");
    }
    if (dies.kind == DieKind::kCuda) return absl::OkStatus();
    return UsageError(absl::StrCat("--profile k80 plans for GPUs, not for --dies ", ToString(dies),
                                   "; list them as in --dies cuda:0,1,2,3, which need not be there"));
  }

  absl::Status ReadProbe() {
    ASSIGN_OR_RETURN(probe_, probe::SavedProbe::Read(probe_path_));
    DieSelection& dies = model_.config.dies;
    if (!dies.kind) {
      dies = probe_->dies();
      spdlog::info("auto: --dies {} (those of the probe)", ToString(dies));
    }
    if (dies.kind == probe_->dies().kind) return absl::OkStatus();
    return absl::FailedPreconditionError(
        absl::StrCat(probe_path_, " measured ", ToString(probe_->dies()), ", which says nothing about ",
                     ToString(dies), "; probe such dies, or leave out ", k80_ ? "--profile" : "--dies"));
  }

  // Then the file describes the dies, and they need not be there.
  bool ForProbedGpus() const {
    return probe_ && probe_->dies().kind != DieKind::kCpu &&
           ToString(probe_->dies()) == ToString(model_.config.dies);
  }

  // Returns a line that says what it has replaced.
  absl::StatusOr<std::string> ApplyProbe(Machine& machine) const {
    if (!probe_->Describes(machine.dies[0]))
      spdlog::warn("{} was measured on other dies than {}", probe_path_, machine.dies[0].name);
    const std::vector<std::string> measured =
        probe_->ApplyTo(machine, model_.config.graphs, k80_ || ForProbedGpus());
    if (!measured.empty())
      return absl::StrCat("these are as measured in ", probe_path_, ": ", absl::StrJoin(measured, ", "));
    return absl::FailedPreconditionError(
        probe_path_ + " holds no figure that a plan uses; run tandem probe again, without --skip");
  }

  ModelFlags model_;
  std::string probe_path_;
  std::optional<probe::SavedProbe> probe_;
  bool k80_ = false;
  std::string json_path_;
};

}  // namespace

std::unique_ptr<Command> MakePlanCommand() { return std::make_unique<PlanCommand>(); }

}  // namespace tandem
