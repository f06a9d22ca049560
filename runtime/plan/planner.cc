#include "runtime/plan/planner.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/base/arithmetic.h"
#include "kernels/base/option.h"
#include "kernels/base/status.h"
#include "runtime/plan/cluster.h"
#include "runtime/plan/cost.h"
#include "runtime/plan/host_placement.h"
#include "runtime/plan/lower.h"
#include "runtime/plan/memory.h"
#include "runtime/plan/remedies.h"

namespace tandem {
namespace {

constexpr int kBasicContext = 32768;
constexpr int kUsefulContext = 16384;  // Experts go to the host rather than leave less.
constexpr int kDefaultSequences = 4;
constexpr int kIdleContexts =
    16;  // A KV pool on auto stops at so many contexts besides those of its sequences.
constexpr int kContextStep = 256;  // A context on auto is cut to a multiple of this.
constexpr size_t kMiB = size_t{1} << 20;

// A scheme's plan, and what choosing among schemes needs to know of it.
struct SchemePlan {
  Plan plan;
  size_t excess_bytes = 0;
};

std::string NameOf(Scheme scheme) { return std::string(ToString(scheme)); }

absl::Status CheckMachine(const RunConfig& config, const Machine& machine) {
  const int dies = config.scheme == Scheme::kSingle ? 1 : DieCount(config.dies);
  if (!config.dies.kind || static_cast<int>(machine.dies.size()) < dies || machine.footprint == nullptr) {
    return absl::InternalError(
        absl::StrCat("the planner was not given the dies of ", Option("dies"), " ", ToString(config.dies)));
  }
  for (const DieInfo& die : machine.dies) {
    if (die.read_gb_per_s > 0 && die.prefill_tflops > 0 && die.prefill_rows > 0) continue;
    return absl::InternalError(absl::StrCat("the planner was not given the rates of ", die.name));
  }
  return absl::OkStatus();
}

absl::Status CheckContext(const ModelSpec& spec, const RunConfig& config) {
  if (config.context <= spec.context || spec.lacking_beyond_context.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "a context of ", config.context, " tokens would give wrong results, since tandem does not implement ",
      spec.lacking_beyond_context, "; keep this model to ", Option("ctx"), " ", spec.context, " or less"));
}

absl::Status CheckCache(const ModelSpec& spec, const RunConfig& config) {
  const int block = InfoOf(config.kv.value_or(DType::kF16)).block_weights;
  for (const Layer& layer : spec.layers) {
    const auto* attention = std::get_if<Attention>(&layer.mixer);
    if (attention == nullptr || attention->head_dim % block == 0) continue;
    return absl::FailedPreconditionError(
        absl::StrCat(Option("kv"), " q8_0 needs attention heads whose size is a multiple of ", block,
                     ", and this model's is ", attention->head_dim, "; use ", Option("kv"), " f16"));
  }
  return absl::OkStatus();
}

absl::Status CheckHostExperts(const ModelSpec& spec, const RunConfig& config) {
  const int layers = MoeLayers(spec);
  if (config.host_experts.value_or(0) <= layers) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(Option("host-experts"), " is ", *config.host_experts, ", but this model has ",
                   layers == 0 ? "no routed experts; leave it out"
                               : absl::StrCat(layers, " layers with experts; give at most that")));
}

absl::Status CheckPeerAccess(const RunConfig& config, const Machine& machine) {
  if (machine.peer_access.ok() || config.scheme == Scheme::kSingle) return absl::OkStatus();
  const auto refuse = [&](const std::string& setting, const std::string& remedy) {
    return absl::FailedPreconditionError(absl::StrCat(
        setting, " needs peer access between the dies: ", machine.peer_access.message(), ". Use ", remedy));
  };
  if (config.scheme == Scheme::kStream)
    return refuse(Option("scheme stream"), absl::StrCat(Option("scheme"), " tp or layer"));
  return config.comm == Comm::kPeer ? refuse(Option("comm peer"), Option("comm host")) : absl::OkStatus();
}

std::vector<Comm> CommsToTry(const RunConfig& config, const Machine& machine) {
  if (config.scheme == Scheme::kSingle) return {};
  if (config.comm != Comm::kAuto) return {config.comm};
  if (config.dies.kind == DieKind::kCpu) return {Comm::kPeer};
  if (machine.ranks() > 1) return {Comm::kNccl};
  if (!machine.peer_access.ok()) return {Comm::kHost};
  if (config.graphs == Graphs::kWhole) return {Comm::kPeer, Comm::kNccl, Comm::kHost};
  return {Comm::kPeer, Comm::kNccl, Comm::kCopy, Comm::kHost};
}

// Describes the die that lacks the most.
absl::Status DoesNotFit(const RunConfig& config, const Machine& machine, const MemoryPlan& memory,
                        int context) {
  const auto worst =
      std::max_element(memory.dies.begin(), memory.dies.end(), [](const DiePlan& a, const DiePlan& b) {
        return a.total_bytes + b.capacity_bytes < b.total_bytes + a.capacity_bytes;
      });
  const DieInfo& die = machine.dies[worst - memory.dies.begin()];
  const bool cannot_page = config.memory == MemoryKind::kManaged && !die.can_page;
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the model does not fit under %s %s: %s has %d MiB %s and needs %d MiB (%d bytes: weights %d MiB, "
      "caches for %d tokens %d, work space %d, driver %d).%s",
      Option("scheme"), NameOf(config.scheme), die.name, worst->capacity_bytes / kMiB,
      worst->capacity_bytes < die.free_bytes ? absl::StrCat("under ", Option("die-memory")) : "free",
      CeilDiv(worst->total_bytes, kMiB), worst->total_bytes,
      (worst->weight_bytes - worst->paged_bytes) / kMiB, std::max(context, config.cache_tokens.value_or(0)),
      worst->cache_bytes / kMiB, (worst->work_bytes + worst->link_bytes) / kMiB, worst->overhead_bytes / kMiB,
      cannot_page ? " This card cannot page, so managed memory cannot exceed its own." : ""));
}

// What was settled besides the scheme, where `given` left it open.
std::vector<std::string> Choices(const ModelSpec& spec, const RunConfig& given, const Machine& machine,
                                 const Plan& plan) {
  const RunConfig& config = plan.config;
  const Arrangement& arrangement = plan.arrangement;
  std::vector<std::string> choices;
  if (config.scheme == Scheme::kTp && given.tp_size == 0 && plan.dies.size() > 2) {
    const char* reason = config.tp_size == 2 ? "pairs of dies, as on a board" : "an odd number of dies";
    if (machine.ranks() > 1)
      reason = GroupWithinRanks(machine) > 0 ? "each group lies within a rank" : "groups must span ranks";
    choices.push_back(absl::StrFormat("%s %d (%s)", Option("tp-size"), config.tp_size, reason));
  }
  if (given.layer_split.empty() && arrangement.stage_layers.size() > 1) {
    choices.push_back(absl::StrCat(Option("layer-split"), " ", absl::StrJoin(arrangement.stage_layers, ","),
                                   " (by free memory; the last stage also has the head)"));
  }
  if (!arrangement.die_weights.empty())
    choices.emplace_back("uneven cuts by free memory (even ones do not fit)");
  if (given.chunk == 0 && plan.fit.ok() &&
      config.chunk < std::min(config.context, MemoryPlanner(spec, given, machine, plan.comms).FirstChunk())) {
    choices.push_back(absl::StrCat(Option("chunk"), " ", config.chunk, " (a larger one does not fit)"));
  }
  if (given.context == 0) {
    const char* whose =
        spec.lacking_beyond_context.empty() ? "the model's own" : "tandem's limit for this model";
    choices.push_back(
        absl::StrCat(Option("ctx"), " ", config.context, " (", whose, " is ", spec.context,
                     config.context < spec.context && plan.fit.ok() ? "; cut to what fits)" : ")"));
  }
  if (given.sequences == 0 && plan.fit.ok()) {
    choices.push_back(absl::StrCat(
        Option("parallel"), " ", config.sequences,
        config.sequences < kDefaultSequences
            ? absl::StrCat(" (more do not fit; a smaller ", Option("ctx"), " makes room for them)")
            : " (the default)"));
  }
  if (given.cache_tokens == 0 && plan.fit.ok())
    choices.push_back(absl::StrCat(Option("cache-tokens"), " ", config.cache_tokens.value_or(0),
                                   " (from the spare memory)"));
  return choices;
}

// Sequences left on auto take only spare memory: they never shorten the basic context, or push weights off a
// die.
MemoryPlan WithMoreSequences(const ModelSpec& spec, RunConfig config, const Machine& machine,
                             const std::vector<Comm>& comms, MemoryPlan one) {
  for (config.sequences = kDefaultSequences; config.sequences > 1; --config.sequences) {
    MemoryPlan more = MemoryPlanner(spec, config, machine, comms).ForContext(one.capacity.context);
    if (more.excess_bytes() == 0) return more;
  }
  return one;
}

// The price is against dies that would hold everything.
std::string DescribeHostExperts(const ModelSpec& spec, const Machine& machine, const Plan& plan,
                                size_t bytes) {
  Plan roomy = plan;
  roomy.arrangement.host_layers.clear();
  for (DiePlan& die : roomy.dies) die.weight_bytes += 2 * die.host_bytes;  // So that none count as paged.
  Predict(spec, machine, roomy);
  return absl::StrFormat(
      "%s %d (the dies are too small, so %d MiB stay in host memory: the routed experts of %d of %d layers. "
      "Predicted: %.1f tok/s in decode and %.0f in prefill, where larger dies would give %.1f and %.0f)",
      Option("host-experts"), *plan.config.host_experts, bytes / kMiB, *plan.config.host_experts,
      MoeLayers(spec), 1000 / plan.predicted_ms, plan.predicted_prefill_tokens_per_s,
      1000 / roomy.predicted_ms, roomy.predicted_prefill_tokens_per_s);
}

// A server's sequences share one pool, and so take little room: too little to be lost to rounding.
int SettleHostExperts(const ModelSpec& spec, RunConfig config, const Machine& machine,
                      const std::vector<Comm>& comms, int context) {
  const ContextGoals goals = config.context > 0 ? ContextGoals{context, context, context}
                                                : ContextGoals{std::min(context, kContextStep),
                                                               std::min(context, kUsefulContext), context};
  const int layers = ChooseHostLayers(spec, config, machine, comms, goals);
  if (layers == 0 || config.sequences > 0 || !config.cache_tokens) return layers;
  config.sequences = kDefaultSequences;
  const int more = ChooseHostLayers(spec, config, machine, comms, goals);
  config.host_experts = more;
  const MemoryPlan memory = MemoryPlanner(spec, config, machine, comms).ForContext(context);
  return memory.fits() && CheckHostMemory(spec, machine, memory).ok() ? more : layers;
}

// For a scheme other than auto.
absl::StatusOr<SchemePlan> PlanScheme(const ModelSpec& spec, RunConfig config, const Machine& machine) {
  const int given_tp_size = config.tp_size;
  if (machine.ranks() > 1) {
    RETURN_IF_ERROR(CheckSpansRanks(config));
    if (config.scheme == Scheme::kTp && config.tp_size == 0) config.tp_size = GroupWithinRanks(machine);
  }
  RETURN_IF_ERROR(Validate(config));
  RETURN_IF_ERROR(CheckPeerAccess(config, machine));
  const std::vector<Comm> comms = CommsToTry(config, machine);

  const int longest = config.cache_tokens > 0 ? std::min(spec.context, *config.cache_tokens) : spec.context;
  const int basic = std::min(BasicContext(spec), longest);
  int context = config.context > 0 ? config.context : basic;
  const bool chooses_host = !config.host_experts;
  if (chooses_host) config.host_experts = SettleHostExperts(spec, config, machine, comms, context);
  const MemoryPlanner planner(spec, config, machine, comms);
  MemoryPlan memory = planner.ForContext(context);
  int context_that_fits = memory.fits() ? context : planner.LargestContext(context);
  if (!memory.fits() && config.context == 0 && context_that_fits >= kContextStep) {
    context = context_that_fits / kContextStep * kContextStep;
    memory = planner.ForContext(context);
  }
  const absl::Status fit =
      memory.fits() ? CheckHostMemory(spec, machine, memory) : DoesNotFit(config, machine, memory, context);
  if (memory.fits() && !fit.ok()) context_that_fits = 0;
  const size_t host_bytes = HostBytes(memory.dies);
  if (config.sequences == 0) memory = WithMoreSequences(spec, config, machine, comms, std::move(memory));
  if (config.context == 0 && context == basic)
    memory = planner.Lengthened(std::move(memory), longest, kContextStep);
  if (config.cache_tokens == 0)
    memory = planner.WithLargerPool(memory, memory.capacity.sequences + kIdleContexts);

  SchemePlan option;
  option.excess_bytes = memory.excess_bytes();
  Plan& plan = option.plan = PlanOf(std::move(memory), config, machine, comms);
  plan.fit = fit;
  plan.context_that_fits = context_that_fits;
  config.tp_size = given_tp_size;
  plan.choices = Choices(spec, config, machine, plan);
  Predict(spec, machine, plan);
  if (chooses_host && host_bytes > 0)
    plan.choices.push_back(DescribeHostExperts(spec, machine, plan, host_bytes));
  return option;
}

// Under stream, if no matrix repays the hand-off and the first die holds them all.
bool LeavesADieIdle(const Plan& plan) { return plan.dies.size() > 1 && plan.barriers_per_token == 0; }

// Plans are compared by their context only up to the basic one.
int CountedContext(const Plan& plan) { return std::min(plan.config.context, kBasicContext); }

// Less is better. Speed decides only among the schemes that rank first here.
auto Rank(const SchemePlan& option) {
  const Plan& plan = option.plan;
  const bool hosts = plan.config.host_experts > 0;
  return std::tuple(!plan.fit.ok(), LeavesADieIdle(plan),
                    plan.fit.ok() && plan.config.context < kUsefulContext, hosts,
                    plan.fit.ok() ? -CountedContext(plan) : -plan.context_that_fits,
                    plan.fit.ok() ? 0 : option.excess_bytes);
}

// The first that is fastest in decode, unless one that is about as fast has the better prefill.
const SchemePlan& Best(const std::vector<SchemePlan>& options, std::string& note) {
  const SchemePlan& fastest =
      *std::min_element(options.begin(), options.end(), [](const SchemePlan& a, const SchemePlan& b) {
        return std::pair(Rank(a), a.plan.predicted_ms) < std::pair(Rank(b), b.plan.predicted_ms);
      });
  const SchemePlan* best = &fastest;
  for (const SchemePlan& option : options) {
    if (Rank(option) != Rank(fastest) || option.plan.predicted_ms > kAboutEqual * fastest.plan.predicted_ms)
      continue;
    if (option.plan.predicted_prefill_tokens_per_s > kAboutEqual * best->plan.predicted_prefill_tokens_per_s)
      best = &option;
  }
  if (best != &fastest) note = "; about as fast, and faster on prompts";
  return *best;
}

std::string Describe(const Plan& plan, int context) {
  const std::string name = NameOf(plan.config.scheme);
  if (!plan.fit.ok()) return name + " does not fit";
  if (LeavesADieIdle(plan)) return name + " would leave a die idle";
  return absl::StrFormat("%s %.2f ms%s%s", name, plan.predicted_ms,
                         plan.config.host_experts > 0 ? " with experts in host memory" : "",
                         plan.config.context < context
                             ? absl::StrCat(" but only ", Option("ctx"), " ", plan.config.context)
                             : "");
}

// Dies that were listed are all used, and so are two if a transport between them was named.
bool MayUseOneDie(const RunConfig& config, const Machine& machine) {
  return machine.on_offer && config.comm == Comm::kAuto;
}

// Where `single` is no candidate, it is still named if it would be faster.
absl::StatusOr<Plan> PlanBestScheme(const ModelSpec& spec, RunConfig config, const Machine& machine) {
  std::vector<SchemePlan> options;
  absl::Status refusal;
  const bool may_stream = !AvoidsPeerAccess(config) && machine.ranks() == 1;
  const bool may_group = machine.ranks() == 1 || GroupWithinRanks(machine) > 0;
  for (const Scheme scheme : {Scheme::kTp, Scheme::kLayer, Scheme::kStream, Scheme::kSingle}) {
    config.scheme = scheme;
    if (scheme == Scheme::kSingle && !MayUseOneDie(config, machine)) continue;
    if ((scheme == Scheme::kStream && !may_stream) || (scheme == Scheme::kTp && !may_group)) continue;
    if (machine.ranks() == 1 && !Validate(config).ok()) continue;
    absl::StatusOr<SchemePlan> option = PlanScheme(spec, config, machine);
    refusal.Update(option.status());
    if (option.ok()) options.push_back(*std::move(option));
  }
  if (options.empty()) return refusal;
  std::string note;
  Plan best = Best(options, note).plan;

  std::vector<std::string> figures;
  figures.reserve(options.size());
  for (const SchemePlan& option : options) figures.push_back(Describe(option.plan, CountedContext(best)));
  std::string reason = absl::StrCat(best.fit.ok() ? "predicted per token: " : "the nearest to fitting: ",
                                    absl::StrJoin(figures, ", "), note);
  config.scheme = Scheme::kSingle;
  if (const absl::StatusOr<SchemePlan> single = PlanScheme(spec, config, machine);
      !MayUseOneDie(config, machine) && single.ok() && single->plan.fit.ok() &&
      single->plan.config.context >= CountedContext(best) && single->plan.predicted_ms < best.predicted_ms) {
    absl::StrAppendFormat(&reason, "; one die alone, with %s single, %.2f ms", Option("scheme"),
                          single->plan.predicted_ms);
  }
  best.choices.insert(best.choices.begin(),
                      absl::StrCat(Option("scheme"), " ", NameOf(best.config.scheme), " (", reason, ")"));
  if (best.config.scheme == Scheme::kSingle) {
    best.config.dies.devices.resize(1);
    best.choices.insert(
        best.choices.begin() + 1,
        absl::StrCat(Option("dies"), " ", ToString(best.config.dies), " (single needs no other)"));
  }
  return best;
}

absl::Status CheckKernels(const ModelSpec& spec, const Machine& machine) {
  Arrangement whole;
  whole.stage_layers = {static_cast<int>(spec.layers.size())};
  const Capacity least = {/*context=*/1, /*sequences=*/1, /*chunk=*/1};
  const std::vector<Program> programs = Lower(spec, Placement(spec, whole), least, *machine.footprint);
  for (const Op& op : programs[0].decode) {
    const char* unmet = machine.footprint->UnmetRequirement(op);
    if (unmet == nullptr) continue;
    return absl::FailedPreconditionError(absl::StrCat("the kernels of ", machine.dies[0].name, " need ",
                                                      unmet, ", which this model lacks; run it with ",
                                                      Option("dies"), " cpu:2"));
  }
  return absl::OkStatus();
}

absl::Status CheckDrafter(const ModelSpec& spec, const RunConfig& config) {
  if (config.draft != Draft::kMtp || spec.mtp) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      Option("draft"), " mtp needs the MTP block of Qwen3.5 or 3.6, and ",
      spec.mtp_fault.empty() ? "this model has none in types that tandem reads"
                             : "this model's cannot be used: " + spec.mtp_fault,
      ". Use a file with the block, put its mtp- file beside it, or use ", Option("draft"), " lookup"));
}

absl::StatusOr<Plan> PlanBestDrafter(const ModelSpec& spec, const RunConfig& config, const Machine& machine) {
  const auto plan_with = [&](Draft draft, const std::string& reason) -> absl::StatusOr<Plan> {
    RunConfig settled = config;
    settled.draft = draft;
    if (draft == Draft::kOff) settled.draft_tokens = 0;
    ASSIGN_OR_RETURN(Plan plan, DraftPlan(spec, settled, machine));
    plan.choices.push_back(
        absl::StrCat(Option("draft"), " ", std::string(ToString(draft)), " (", reason, ")"));
    return plan;
  };
  if (config.chunk == 1) return plan_with(Draft::kOff, Option("chunk") + " 1 leaves no row for a draft");
  // Drafts get only the memory that is left over, but come before a context on auto past the basic one.
  ASSIGN_OR_RETURN(Plan plain, plan_with(Draft::kOff, "drafts would need more memory"));
  if (!plain.fit.ok()) return plain;
  const auto costs_nothing = [&](const absl::StatusOr<Plan>& plan) {
    return plan.ok() && plan->fit.ok() && plan->config.scheme == plain.config.scheme &&
           CountedContext(*plan) >= CountedContext(plain) && plan->config.chunk == plain.config.chunk &&
           plan->config.sequences == plain.config.sequences &&
           plan->config.host_experts == plain.config.host_experts &&
           std::none_of(plan->dies.begin(), plan->dies.end(),
                        [](const auto& die) { return die.paged_bytes > 0; });
  };
  std::string reason = spec.mtp_fault.empty() ? "the model has no MTP block that tandem reads"
                                              : "the MTP block cannot be used: " + spec.mtp_fault;
  if (spec.mtp) {
    if (auto plan = plan_with(Draft::kMtp, "the model has the block"); costs_nothing(plan)) return plan;
    reason = "the MTP block does not fit";
  }
  if (auto plan = plan_with(Draft::kLookup, reason); costs_nothing(plan)) return plan;
  return plain;
}

absl::StatusOr<Plan> PlanAllDies(const ModelSpec& spec, const RunConfig& config, const Machine& machine) {
  // The number of stages in a cluster is not known before its groups are.
  RunConfig checked = config;
  if (machine.ranks() > 1) checked.layer_split.clear();
  RETURN_IF_ERROR(Validate(checked));
  RETURN_IF_ERROR(CheckMachine(config, machine));
  if (config.draft == Draft::kAuto) return PlanBestDrafter(spec, config, machine);
  RETURN_IF_ERROR(CheckDrafter(spec, config));
  RETURN_IF_ERROR(CheckContext(spec, config));
  RETURN_IF_ERROR(CheckCache(spec, config));
  RETURN_IF_ERROR(CheckHostExperts(spec, config));
  RETURN_IF_ERROR(CheckKernels(spec, machine));
  RunConfig settled = config;
  settled.scheme = DieCount(config.dies) == 1 ? Scheme::kSingle : ImpliedScheme(config);
  if (settled.scheme == Scheme::kAuto) return PlanBestScheme(spec, config, machine);

  ASSIGN_OR_RETURN(SchemePlan option, PlanScheme(spec, settled, machine));
  if (config.scheme == Scheme::kAuto) {
    const std::string reason = settled.scheme == Scheme::kSingle ? "there is one die"
                               : settled.scheme == Scheme::kTp
                                   ? absl::StrCat(Option("tp-size"), " was given")
                                   : absl::StrCat(Option("stream-share"), " was given");
    option.plan.choices.insert(
        option.plan.choices.begin(),
        absl::StrCat(Option("scheme"), " ", NameOf(settled.scheme), " (", reason, ")"));
  }
  return std::move(option.plan);
}

}  // namespace

size_t HostBytes(const std::vector<DiePlan>& dies) {
  size_t bytes = 0;
  for (const DiePlan& die : dies) bytes += die.host_bytes;
  return bytes;
}

int BasicContext(const ModelSpec& spec) { return std::min(spec.context, kBasicContext); }

bool AvoidsPeerAccess(const RunConfig& config) {
  return config.dies.kind == DieKind::kCuda && config.comm == Comm::kHost &&
         ImpliedScheme(config) != Scheme::kStream;
}

absl::StatusOr<Plan> MakePlan(const ModelSpec& spec, const RunConfig& config, const Machine& machine,
                              const SmallerModels& smaller) {
  ASSIGN_OR_RETURN(Plan plan, DraftPlan(spec, config, machine));
  if (plan.fit.ok()) return plan;
  plan.fit = absl::ResourceExhaustedError(absl::StrCat(
      plan.fit.message(), " ",
      DescribeRemedies(spec, OverAllDies(config, machine), machine, plan.context_that_fits, smaller)));
  return plan;
}

absl::StatusOr<Plan> DraftPlan(const ModelSpec& spec, const RunConfig& config, const Machine& machine) {
  if (machine.ranks() == 1) return PlanAllDies(spec, config, machine);
  RETURN_IF_ERROR(CheckSpansRanks(config));
  ASSIGN_OR_RETURN(Plan plan, PlanAllDies(spec, OverAllDies(config, machine), machine));
  plan.config.dies = config.dies;
  plan.config.threads = config.threads;
  return plan;
}

}  // namespace tandem
