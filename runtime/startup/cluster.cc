#include "runtime/startup/cluster.h"

#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/option.h"
#include "kernels/base/status.h"
#include "kernels/cuda/cuda_backend.h"
#include "models/quoted.h"
#include "runtime/plan/cluster.h"
#include "runtime/plan/host_placement.h"

namespace tandem {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DieInfo, kind, name, free_bytes, overhead_bytes, can_page, has_watchdog,
                                   prefill_rows, read_gb_per_s, launch_us, prefill_tflops, multiprocessors,
                                   gigahertz, tensor_cores, half_blas, exact, launch_choices)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Host, free_bytes, threads, thread_speed)

namespace {

static_assert(MessageTag::kMostDies == RunConfig::kMaxDies);

absl::StatusOr<std::vector<nlohmann::json>> GatherJson(World& world, const nlohmann::json& own) {
  ASSIGN_OR_RETURN(const std::vector<Payload> payloads, world.Gather(nlohmann::json::to_msgpack(own)));
  std::vector<nlohmann::json> all;
  all.reserve(payloads.size());
  for (const Payload& payload : payloads) all.push_back(nlohmann::json::from_msgpack(payload));
  return all;
}

size_t DigestOf(const uint8_t* data, size_t bytes) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(data), bytes});
}

// By what a message calls each part. Reading all rows would take each rank as long as loading the whole.
std::map<std::string, size_t> DigestsOf(const Checkpoint& checkpoint) {
  std::map<std::string, size_t> digests;
  const auto add = [&](const std::string& part, const nlohmann::json& value) {
    const Payload bytes = nlohmann::json::to_msgpack(value);
    digests[part] = DigestOf(bytes.data(), bytes.size());
  };
  for (const auto& [key, value] : checkpoint.metadata.entries()) {
    if (absl::StartsWith(key, "general.") && key != "general.architecture")
      continue;  // Such as a folder's name.
    add("the setting " + Quoted(key), std::visit([](const auto& one) { return nlohmann::json(one); }, value));
  }
  for (const Tensor& tensor : checkpoint.tensors) {
    std::vector<uint8_t> scratch(tensor.row_bytes());
    const size_t row = DigestOf(tensor.row(tensor.count * tensor.rows / 2, scratch.data()), scratch.size());
    add("the tensor " + Quoted(tensor.name), {tensor.type, tensor.count, tensor.rows, tensor.cols, row});
  }
  return digests;
}

bool IsAboutOneMachine(const std::string& option) {
  return option == "dies" || option == "threads" || option == "nccl-lib";
}

std::map<std::string, std::string> SharedOptions(const RunConfig& config) {
  std::map<std::string, std::string> options;
  for (const auto& [name, value] : OptionValues(config)) {
    if (!IsAboutOneMachine(name)) options[name] = value;
  }
  return options;
}

// How many ranks, this one included, run on this machine; and on these very processors.
absl::StatusOr<Neighbours> CountNeighbours(World& world) {
  cpu_set_t allowed = {};
  sched_getaffinity(0, sizeof(allowed), &allowed);
  ASSIGN_OR_RETURN(const std::vector<Payload> sets, world.Gather(PayloadOf(absl::MakeSpan(&allowed, 1))));
  Neighbours found = {0, 0};
  for (int rank = 0; rank < world.size(); ++rank) {
    if (world.machine(rank) != world.machine(world.rank())) continue;
    ++found.in_memory;
    if (sets[rank] == sets[world.rank()]) ++found.on_processors;
  }
  return found;
}

// Each as its machine and its address there. NCCL takes NCCL_HOSTID for the machine, if that is set.
absl::StatusOr<std::set<std::pair<std::string, std::string>>> PlacesOfGpus(const World& world,
                                                                           const DieSelection& dies) {
  std::set<std::pair<std::string, std::string>> places;
  if (dies.kind == DieKind::kCpu) return places;
  ASSIGN_OR_RETURN(const std::vector<GpuInfo> gpus, ListGpus());
  const char* alias = std::getenv("NCCL_HOSTID");
  const std::string machine = alias != nullptr ? alias : absl::StrCat("rank ", world.machine(world.rank()));
  for (const int device : dies.devices) places.emplace(machine, gpus[device].pci_address);
  return places;
}

absl::Status CheckDiesOfRanks(const World& world, const Dies& dies) {
  const std::vector<DieInfo>& all = dies.machine.dies;
  if (all.size() > RunConfig::kMaxDies) {
    return absl::FailedPreconditionError(absl::StrCat("the ranks have ", all.size(),
                                                      " dies, and the most is ", RunConfig::kMaxDies,
                                                      "; name fewer with ", Option("dies")));
  }
  for (size_t die = 0; die < all.size(); ++die) {
    if (all[die].kind != all[0].kind) {
      return absl::FailedPreconditionError(absl::StrCat(
          world.Name(dies.ranks.of_die[die]), " has ", std::string(ToString(all[die].kind)), " dies and ",
          world.Name(0), " has ", std::string(ToString(all[0].kind)), " dies; give all the same kind with ",
          Option("dies"), ", or see 'tandem doctor' on each"));
    }
    if (all[die].has_watchdog) {
      return absl::FailedPreconditionError(absl::StrCat(
          all[die].name, " drives a display, so the driver would end its waits for other ranks; ",
          "leave it out with ", Option("dies")));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CompareModels(World& world, const Checkpoint& checkpoint) {
  ASSIGN_OR_RETURN(const std::vector<nlohmann::json> all, GatherJson(world, DigestsOf(checkpoint)));
  for (int rank = 1; rank < world.size(); ++rank) {
    for (const auto& [one, other] : {std::pair{0, rank}, {rank, 0}}) {
      for (const auto& [part, digest] : all[one].items()) {
        if (all[other].contains(part) && all[other][part] == digest) continue;
        return absl::FailedPreconditionError(absl::StrCat(world.Name(rank), " has another model than ",
                                                          world.Name(0), ": they differ in ", part,
                                                          "; put the same files on every machine"));
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<RunConfig> ShareConfig(World& world, const RunConfig& own) {
  const nlohmann::json settings = {{"options", SharedOptions(own)},
                                   {"sequences", own.sequences},
                                   {"cache_tokens", own.cache_tokens.value_or(-1)},
                                   {"recording", own.recording}};
  ASSIGN_OR_RETURN(const std::vector<nlohmann::json> all, GatherJson(world, settings));
  const nlohmann::json defaults = SharedOptions(RunConfig());
  const nlohmann::json& options = all[0]["options"];
  for (int rank = 1; rank < world.size(); ++rank) {
    for (const auto& [name, value] : all[rank]["options"].items()) {
      if (value == options.value(name, "") || value == defaults.value(name, "")) continue;
      return absl::InvalidArgumentError(absl::StrCat(world.Name(rank), " has ", Option(name), " ",
                                                     value.get<std::string>(), " and ", world.Name(0),
                                                     " has not; give all ranks the same"));
    }
  }
  if (world.rank() == 0) return own;
  RunConfig config;
  for (const auto& [name, value] : options.items())
    RETURN_IF_ERROR(SetOption(config, name, value.get<std::string>()));
  config.sequences = all[0]["sequences"];
  if (const int pool = all[0]["cache_tokens"]; pool >= 0) config.cache_tokens = pool;
  config.recording = all[0]["recording"];
  config.dies = own.dies;
  config.threads = own.threads;
  config.nccl_lib = own.nccl_lib;
  world.SetPatience(absl::Seconds(config.timeout_s));
  return config;
}

absl::StatusOr<Dies> OpenRankDies(const ModelSpec& spec, RunConfig& config, const Hooks& hooks) {
  World& world = *hooks.world;
  RETURN_IF_ERROR(CheckSpansRanks(config));
  ASSIGN_OR_RETURN(const Neighbours neighbours, CountNeighbours(world));
  ASSIGN_OR_RETURN(Dies dies, OpenOwnDies(spec, config, neighbours, hooks));
  Machine& machine = dies.machine;
  ASSIGN_OR_RETURN(const auto gpus, PlacesOfGpus(world, config.dies));
  ASSIGN_OR_RETURN(const std::vector<nlohmann::json> all,
                   GatherJson(world, {{"dies", machine.dies},
                                      {"host", machine.hosts[0]},
                                      {"gpus", nlohmann::json::array_t(gpus.begin(), gpus.end())}}));

  machine.dies.clear();
  machine.hosts.clear();
  dies.ranks = {&world, {}, world.rank()};
  std::map<nlohmann::json, int> owners;
  for (int rank = 0; rank < world.size(); ++rank) {
    machine.hosts.push_back(all[rank]["host"]);
    for (const nlohmann::json& die : all[rank]["dies"]) {
      absl::StrAppend(&machine.dies.emplace_back(die.get<DieInfo>()).name, " on ", world.Name(rank));
      dies.ranks.of_die.push_back(rank);
    }
    for (const nlohmann::json& gpu : all[rank]["gpus"]) {
      const auto [owner, is_new] = owners.emplace(gpu, rank);
      if (is_new) continue;
      return absl::FailedPreconditionError(absl::StrCat(
          "ranks ", owner->second, " and ", rank, " both have the GPU at ", gpu[1].get<std::string>(), " of ",
          world.host(rank), "; start one rank on each machine, or give each its own with ", Option("dies")));
    }
  }
  machine.rank_of_die = dies.ranks.of_die;
  RETURN_IF_ERROR(CheckDiesOfRanks(world, dies));
  // NCCL would use it between the GPUs of two processes too, where it has not been tested.
  if (neighbours.in_memory > 1 && config.dies.kind == DieKind::kCuda)
    machine.peer_access.Update(absl::UnavailableError("several ranks share this machine"));
  return dies;
}

absl::StatusOr<Plan> PlanRanks(const ModelSpec& spec, const RunConfig& config, const Dies& dies) {
  ASSIGN_OR_RETURN(Plan plan, MakePlan(spec, config, dies.machine));

  // Dies that disagreed on a cut could still exchange sums of the right size.
  World& world = *dies.ranks.world;
  nlohmann::json shape = {SharedOptions(plan.config), plan.capacity.pages, plan.arrangement.die_weights};
  for (const DiePlan& die : plan.dies) shape.push_back({die.weight_bytes, die.cache_bytes});
  ASSIGN_OR_RETURN(const std::vector<nlohmann::json> all, GatherJson(world, shape));
  for (int rank = 1; rank < world.size(); ++rank) {
    if (all[rank] == all[0]) continue;
    return absl::FailedPreconditionError(absl::StrCat(world.Name(rank), " has made another plan than ",
                                                      world.Name(0), "; build both from the same source"));
  }
  if (plan.config.host_experts > 0)
    plan.capacity.host_threads =
        HostThreadsPerDie(OverAllDies(plan.config, dies.machine), dies.machine, world.rank());
  return plan;
}

absl::Status ShareReadRates(const Ranks& ranks, std::vector<DieUsage>& dies) {
  std::vector<double> own;
  own.reserve(dies.size());
  for (const DieUsage& die : dies) own.push_back(die.memory_gb_per_s.value_or(0));
  ASSIGN_OR_RETURN(const std::vector<Payload> all, ranks.world->Gather(PayloadOf(own)));
  for (size_t die = 0; die < dies.size(); ++die)
    dies[die].memory_gb_per_s = ItemsOf<double>(all[ranks.of_die[die]]).at(die);
  return absl::OkStatus();
}

}  // namespace tandem
