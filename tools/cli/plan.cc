// tandem plan: how a model would lie on its dies, what that takes, and how fast it is predicted to be.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status.h"
#include "kernels/base/watchdog.h"
#include "runtime/plan/cluster.h"
#include "runtime/plan/cost.h"
#include "runtime/plan/profiles.h"
#include "runtime/startup/context_warning.h"
#include "runtime/startup/dies.h"
#include "tools/cli/command.h"
#include "tools/cli/destination.h"
#include "tools/cli/model_flags.h"
#include "tools/cli/plan_output.h"
#include "tools/convert/convert.h"
#include "tools/measure/probe/saved_probe.h"
#include "tools/measure/report/provenance.h"

namespace tandem {
namespace {

constexpr int kDeepest = 1 << 30;

absl::StatusOr<Checkpoint> OpenPlannedModel(const std::string& model, bool any_type) {
  absl::StatusOr<Checkpoint> shapes = OpenShapes(model, any_type);
  if (!absl::EndsWith(shapes.status().message(), kGiveWeightType)) return shapes;
  return absl::Status(shapes.status().code(), absl::StrCat(shapes.status().message(), ", as in --type Q4_K"));
}

// The model's settings and shapes, with the types that `convert` would give its tensors.
Checkpoint WithTypesOf(Checkpoint model, Mix mix) {
  const std::vector<TypeChoice> choices = ChooseTypes(model, mix);
  for (size_t index = 0; index < choices.size(); ++index) {
    Tensor& tensor = model.tensors[index];
    if (tensor.name != "rope_freqs.weight") tensor.type = choices[index].type;  // Whose values are read.
  }
  return model;
}

std::string FlagsOfMix(Mix mix) {
  return absl::StrCat("--type ", std::string(InfoOf(mix.named).name), mix.pure ? " --pure" : "");
}

// One type for each number of bits, down to the smallest file that can be made.
std::vector<SmallerModel> SmallerTypes(const Checkpoint& source, bool pure) {
  std::vector<Mix> mixes;
  for (const DType type :
       {DType::kQ8_0, DType::kQ6_K, DType::kQ5_K, DType::kQ4_K, DType::kQ3_K, DType::kQ2_K})
    mixes.push_back({type, pure});
  if (!pure) mixes.push_back({DType::kQ2_K, true});
  std::vector<SmallerModel> models;
  for (const Mix mix : mixes) {
    absl::StatusOr<ModelSpec> spec = DescribeModel(WithTypesOf(source, mix));
    if (spec.ok()) models.push_back({FlagsOfMix(mix), *std::move(spec)});
  }
  return models;
}

std::string ProfileNames(const char* separator) {
  return absl::StrJoin(Profiles(), separator,
                       [](std::string* out, const Profile& profile) { *out += profile.name; });
}

class PlanCommand final : public Command {
 public:
  About about() const override {
    return {"plan",
            "Show the split, the memory per die and the predicted speed, without reading any weights",
            {"tandem plan model.gguf", "tandem plan model.gguf --profile k80 --scheme layer --ctx 32768",
             "tandem plan model.gguf --profile k80 --dies cuda:0,1,2,3 --kv q8_0 --json plan.json",
             "tandem plan hf:Qwen/Qwen3-8B --type Q4_K --profile p40 --dies cuda:0 --depth 0,32768",
             "tandem plan model.gguf --profile k80 --machines 2 --network-gbit 10 --network-us 50",
             "tandem plan model.gguf --probe probe.json"}};
  }

  void Declare(Flags& flags) override {
    flags.Custom("--profile", ProfileNames("|"),
                 "Plan for such Tesla cards, on any machine: up to two dies, or those of --dies",
                 [this](std::string_view value) { return SetProfile(std::string(value)); });
    flags.Custom("--type", "TYPE", "Plan for the file that `tandem convert` would make with this type",
                 [this](std::string_view value) {
                   type_ = DTypeFromName(value);
                   if (type_) return absl::OkStatus();
                   return UsageError(absl::StrCat(
                       "'", std::string(value), "' is not one of ",
                       absl::StrJoin(kDTypes, ", ",
                                     [](std::string* out, const DTypeInfo& info) { *out += info.name; })));
                 });
    flags.Switch("--pure", "As for convert: every matrix takes that type", &pure_);
    flags.TokenCounts("--depth", "Predict with so many tokens in the context beforehand. Default: 0", 0,
                      kDeepest, &depths_);
    flags.Path("--probe", "Predict from what `tandem probe --json` measured; by default, for its dies",
               &probe_path_);
    flags.Integer("--machines", "Plan for a cluster of so many machines, each with these dies. Default: 1", 1,
                  RunConfig::kMaxDies, &machines_);
    flags.Real("--network-gbit", "The rate of its links, in Gbit/s. Default: 1", 0.001, 1e4, &network_gbit_);
    flags.Real("--network-us", "Their latency, one way, in microseconds. Default: 100", 0, 1e7, &network_us_);
    flags.Integer("--parallel", "Sequences at once, which share a KV pool as under serve. Default: 1", 1,
                  RunConfig::kMaxSequences, &model_.config.sequences);
    flags.TokenCount("--cache-tokens", "That pool. Default: what the spare memory holds", 1,
                     RunConfig::kMaxCacheTokens, &cache_tokens_);
    flags.Path("--json", "Save the plan; - prints it in place of the table", &json_path_);
    model_.Declare(flags);
  }

  absl::Status Run() override {
    if (cache_tokens_ > 0 || model_.config.sequences > 1) model_.config.cache_tokens = cache_tokens_;
    const bool listed = model_.config.dies.kind.has_value();
    if (profile_ != nullptr) RETURN_IF_ERROR(NameProfileDies());
    if (!probe_path_.empty()) RETURN_IF_ERROR(ReadProbe());
    RETURN_IF_ERROR(CheckFlags());
    ASSIGN_OR_RETURN(const Checkpoint source, OpenPlannedModel(model_.model, /*any_type=*/type_.has_value()));
    ASSIGN_OR_RETURN(Destination json, Destination::Open(json_path_, {model_.model, probe_path_}));
    const Checkpoint checkpoint = type_ ? WithTypesOf(source, {*type_, pure_}) : source;
    ASSIGN_OR_RETURN(const ModelSpec spec, DescribeModel(checkpoint));
    std::optional<Watchdog> closing;
    Dies dies;
    const absl::Cleanup guard = [&] {
      closing.emplace(absl::Minutes(1), "closing the dies", Watchdog::kDriverHung);
    };
    const DieSelection& selection = model_.config.dies;
    if (profile_ != nullptr || ForProbedGpus()) {
      dies.machine = profile_ != nullptr ? ProfileMachine(*profile_, selection.devices) : probe_->Gpus();
      LimitArithmetic(model_.config, dies.machine);
      dies.machine.on_offer = !listed && selection.kind == DieKind::kCuda;
    } else {
      ASSIGN_OR_RETURN(
          dies, machines_ > 1 ? OpenOwnDies(spec, model_.config, {}, {}) : OpenDies(spec, model_.config));
    }
    ASSIGN_OR_RETURN(std::vector<std::string> assumptions, Premises(dies.machine));
    if (machines_ > 1) RETURN_IF_ERROR(Multiply(dies.machine));
    ASSIGN_OR_RETURN(const Plan plan,
                     PlanForDepths(spec, dies.machine, [&] { return SmallerTypes(source, pure_); }));
    for (const std::string& choice : plan.choices) spdlog::info("auto: {}", choice);
    WarnOfLongContext(spec, plan.config.context);
    for (std::string& line : Assumptions(dies.machine, plan)) assumptions.push_back(std::move(line));

    const PlanOutput output = {spec, dies.machine, plan, depths_, std::move(assumptions)};
    nlohmann::ordered_json report =
        StartReport("tandem.plan", model_.model, checkpoint, output.AsEngineInfo());
    if (profile_ != nullptr) report["hardware"]["profile"] = profile_->name;
    if (probe_) report["probe"] = probe_path_;
    output.AddTo(report);
    RETURN_IF_ERROR(json.PrintBeside(output.Text()));
    RETURN_IF_ERROR(json.Write(ReportText(report)));
    RETURN_IF_ERROR(json.Commit());
    return plan.fit;
  }

 private:
  absl::Status SetProfile(const std::string& name) {
    for (const Profile& profile : Profiles()) {
      if (!absl::EqualsIgnoreCase(name, profile.name)) continue;
      profile_ = &profile;
      return absl::OkStatus();
    }
    return UsageError(absl::StrCat("--profile cannot be '", name, "'; give ", ProfileNames(", ")));
  }

  int deepest() const { return *std::max_element(depths_.begin(), depths_.end()); }

  // Before the hub is asked.
  absl::Status CheckFlags() const {
    if (!model_.chat_template.empty()) spdlog::warn("--chat-template has no effect on plan");
    if (pure_ && !type_) return UsageError("--pure needs a type, as in --type Q3_K");
    if (depths_.empty()) return UsageError("--depth needs a number, as in --depth 0,32768");
    if (const int context = model_.config.context; context > 0 && deepest() > context) {
      return UsageError(
          absl::StrCat("--depth ", deepest(), " lies beyond --ctx ", context, "; leave --ctx out"));
    }
    if (machines_ == 1 && (network_gbit_ >= 0 || network_us_ >= 0))
      return UsageError("--network-gbit and --network-us describe a cluster; add --machines 2 or more");
    const absl::Status status = machines_ > 1 ? ValidateRank(model_.config) : Validate(model_.config);
    return status.ok() ? status : UsageError(std::string{status.message()});
  }

  absl::Status Multiply(Machine& machine) const {
    if (const size_t dies = machines_ * machine.dies.size(); dies > RunConfig::kMaxDies) {
      return UsageError(absl::StrCat("--machines ", machines_, " makes ", dies, " dies, and the most is ",
                                     RunConfig::kMaxDies, "; give fewer, or fewer --dies"));
    }
    if (model_.config.threads > 0) machine.hosts[0].threads = model_.config.threads;
    if (network_gbit_ >= 0) machine.network.gbit_per_s = network_gbit_;
    if (network_us_ >= 0) machine.network.latency_us = network_us_;
    machine = ClusterOf(machine, machines_);
    return absl::OkStatus();
  }

  // Says where the model's types and the dies' figures come from, having applied those of a probe.
  absl::StatusOr<std::vector<std::string>> Premises(Machine& machine) const {
    std::vector<std::string> lines;
    if (type_)
      lines.push_back("the weights are as `tandem convert " + FlagsOfMix({*type_, pure_}) + "` writes them");
    if (profile_ != nullptr) {
      lines.push_back(absl::StrCat("each ", profile_->card,
                                   " is idle and has ECC on; the profile's rates come from its "
                                   "specifications, and none was measured"));
    }
    if (probe_) {
      ASSIGN_OR_RETURN(lines.emplace_back(), ApplyProbe(machine));
    }
    return lines;
  }

  // A context on auto is at least what the depths need, even if that does not fit.
  absl::StatusOr<Plan> PlanForDepths(const ModelSpec& spec, const Machine& machine,
                                     const SmallerModels& smaller) const {
    RunConfig config = model_.config;
    if (config.context == 0 && deepest() > 0) {
      ASSIGN_OR_RETURN(const Plan draft, DraftPlan(spec, config, machine));
      if (draft.config.context < deepest()) {
        config.context = deepest();
        spdlog::info("auto: --ctx {} (what --depth needs)", config.context);
      }
    }
    return MakePlan(spec, config, machine, smaller);
  }

  absl::Status NameProfileDies() {
    DieSelection& dies = model_.config.dies;
    if (!dies.kind) {
      dies.kind = DieKind::kCuda;
      dies.devices = {0, 1};
      spdlog::info("auto: --dies cuda:0,1 (two dies of the {}; for one, give --dies cuda:0)", profile_->card);
    }
    if (dies.kind == DieKind::kCuda) return absl::OkStatus();
    return UsageError(absl::StrCat("--profile ", profile_->name, " plans for GPUs, not for --dies ",
                                   ToString(dies),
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
    return absl::FailedPreconditionError(absl::StrCat(
        probe_path_, " measured ", ToString(probe_->dies()), ", which says nothing about ", ToString(dies),
        "; probe such dies, or leave out ", profile_ != nullptr ? "--profile" : "--dies"));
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
        probe_->ApplyTo(machine, model_.config.graphs, profile_ != nullptr || ForProbedGpus());
    if (!measured.empty())
      return absl::StrCat("these are as measured in ", probe_path_, ": ", absl::StrJoin(measured, ", "));
    return absl::FailedPreconditionError(
        probe_path_ + " holds no figure that a plan uses; run tandem probe again, without --skip");
  }

  ModelFlags model_;
  std::string probe_path_;
  std::optional<probe::SavedProbe> probe_;
  const Profile* profile_ = nullptr;
  std::optional<DType> type_;
  int cache_tokens_ = 0;
  int machines_ = 1;
  double network_gbit_ = -1;  // Until it is given, as the next.
  double network_us_ = -1;
  bool pure_ = false;
  std::vector<int> depths_ = {0};
  std::string json_path_;
};

}  // namespace

std::unique_ptr<Command> MakePlanCommand() { return std::make_unique<PlanCommand>(); }

}  // namespace tandem
