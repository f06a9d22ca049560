#include "runtime/startup/dies.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "comm/link_child.h"
#include "kernels/base/option.h"
#include "kernels/base/status.h"
#include "kernels/base/watchdog.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/host.h"
#include "kernels/cuda/cuda_backend.h"
#include "runtime/plan/gpu_choice.h"

namespace tandem {
namespace {

using Backends = std::vector<std::unique_ptr<Backend>>;

std::vector<Backend*> Pointers(const Backends& backends) {
  std::vector<Backend*> pointers(backends.size());
  std::transform(backends.begin(), backends.end(), pointers.begin(),
                 [](const auto& one) { return one.get(); });
  return pointers;
}

// The `usual` number, unless the other settings need another.
DieSelection ChooseCpuDies(RunConfig config, int usual) {
  config.dies.kind = DieKind::kCpu;
  const bool one =
      config.scheme == Scheme::kSingle || (config.threads == 1 && ImpliedScheme(config) == Scheme::kAuto);
  const int least = one ? 1 : usual;
  for (config.dies.cpu_dies = least; config.dies.cpu_dies <= RunConfig::kMaxDies; ++config.dies.cpu_dies) {
    if (Validate(config).ok()) return config.dies;
  }
  config.dies.cpu_dies = least;
  return config.dies;
}

absl::Status ChooseDies(const ModelSpec& spec, RunConfig& config, int usual_cpu_dies = 2) {
  const absl::StatusOr<std::vector<GpuInfo>> gpus = ListGpus();
  std::string reason(gpus.status().message());
  if (gpus.ok()) {
    ASSIGN_OR_RETURN(GpuChoice choice, ChooseGpus(*gpus, spec, config));
    config.dies.kind = DieKind::kCuda;
    config.dies.devices = std::move(choice.devices);
    reason = std::move(choice.reason);
  } else {
    config.dies = ChooseCpuDies(config, usual_cpu_dies);
  }
  spdlog::info("auto: {} {} ({})", Option("dies"), ToString(config.dies), reason);
  return absl::OkStatus();
}

// The order stays as it was given where other flags refer to it: the shares of --layer-split, and the first
// die under `single`.
absl::Status OrderListedGpus(RunConfig& config) {
  std::vector<int>& devices = config.dies.devices;
  if (devices.size() <= 2 || config.scheme == Scheme::kSingle || config.layer_split.size() > 1) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::vector<GpuInfo> gpus, ListGpus());
  std::vector<GpuInfo> listed;
  for (const int device : devices) {
    if (device >= static_cast<int>(gpus.size())) return absl::OkStatus();  // Opening it will say so.
    listed.push_back(gpus[device]);
  }
  const std::vector<int> ordered = OrderByTopology(listed);
  if (ordered == devices) return absl::OkStatus();
  devices = ordered;
  spdlog::info("the dies work in the order {}, so that those of one board or PCIe switch adjoin",
               ToString(config.dies));
  return absl::OkStatus();
}

absl::StatusOr<Backends> OpenCpuDies(RunConfig& config) {
  const int dies = config.dies.cpu_dies;
  const int used = config.scheme == Scheme::kSingle ? 1 : dies;
  if (config.threads == 0) config.threads = std::max(UsableProcessors(), used);
  Backends backends;
  for (int index = 0; index < used; ++index) {
    const int threads = config.threads / dies + (index < config.threads % dies ? 1 : 0);
    ASSIGN_OR_RETURN(backends.emplace_back(), CreateCpuBackend({index, used, threads, config.math}));
  }
  return backends;
}

Host ThisHost(const Hooks& hooks) {
  const double speed = hooks.host_thread_speed.value_or(cpu::ThreadSpeed(BestInstructionSet()));
  return {cpu::AvailableMemoryBytes(), UsableProcessors(), speed};
}

// `count` dies like `first`, of which a plan may take only that one.
Machine OfferedLike(const Backend& first, size_t count, const Hooks& hooks) {
  Machine machine;
  machine.dies.assign(count, first.info());
  machine.footprint = &first.footprint();
  machine.on_offer = true;
  machine.hosts = {ThisHost(hooks)};
  return machine;
}

// A GPU that was once opened keeps a context until the process ends. So of GPUs `on_offer`, which are all
// alike, the others are opened only if the plan for dies like the first has a use for them.
absl::StatusOr<Backends> OpenOfferedGpus(const ModelSpec& spec, const RunConfig& config, CudaOptions options,
                                         const Hooks& hooks) {
  const std::vector<int> devices = std::exchange(options.devices, {config.dies.devices[0]});
  ASSIGN_OR_RETURN(Backends backends, CreateCudaBackends(options));
  const absl::StatusOr<Plan> plan = DraftPlan(spec, config, OfferedLike(*backends[0], devices.size(), hooks));
  if (plan.ok() && plan->dies.size() == 1) return backends;
  options.devices = devices;
  if (options.managed) {  // Whether they may share managed memory is asked of all together.
    backends.clear();
  } else {
    options.devices.erase(options.devices.begin());
  }
  ASSIGN_OR_RETURN(Backends others, CreateCudaBackends(options));
  std::move(others.begin(), others.end(), std::back_inserter(backends));
  return backends;
}

absl::StatusOr<Backends> OpenGpuDies(const ModelSpec& spec, RunConfig& config, bool on_offer,
                                     const Hooks& hooks) {
  // NCCL is loaded only if it is needed, but a mistyped path must not pass unnoticed.
  std::error_code ignored;
  if (config.nccl_lib.find('/') != std::string::npos &&
      !std::filesystem::is_regular_file(config.nccl_lib, ignored)) {
    return absl::NotFoundError(Option("nccl-lib ") + config.nccl_lib +
                               " is not a file; give the path of a libnccl.so.2");
  }
  CudaOptions options = {config.dies.devices, config.dies.kind == DieKind::kPartition,
                         config.dies.partition_sms, config.math};
  options.newest_architecture = static_cast<int>(config.kernels);
  options.managed = config.memory == MemoryKind::kManaged;
  options.launch_choice = hooks.launch_choice;
  options.watchdog = hooks.watchdog;
  const bool single = config.scheme == Scheme::kSingle;
  if (single) options.devices.resize(1);
  ASSIGN_OR_RETURN(Backends backends,
                   on_offer ? OpenOfferedGpus(spec, config, options, hooks) : CreateCudaBackends(options));
  if (single) backends.resize(1);
  if (config.threads == 0) config.threads = UsableProcessors();
  if (options.partition) spdlog::info("the dies are partitions of one GPU: they say nothing about a link");
  return backends;
}

// Why peer access along `routes` is unsafe; empty if it is not.
absl::StatusOr<std::string> IommuObjection(const std::vector<Route>& routes, const RunConfig& config,
                                           const Hooks& hooks) {
  if (config.dies.kind != DieKind::kCuda) return "";
  ASSIGN_OR_RETURN(const std::vector<GpuInfo> gpus, ListGpus());
  for (const Route& route : routes) {
    const GpuInfo& from = gpus[config.dies.devices[route.from]];
    if (!IommuTranslates(from.pci_address, hooks.pci_devices)) continue;
    ASSIGN_OR_RETURN(const bool nvlink, HasNvlink(from.ordinal, config.dies.devices[route.to]));
    if (nvlink) continue;
    return absl::StrCat("an IOMMU translates the addresses of cuda:", from.ordinal,
                        ", and NVIDIA does not support peer access then, since data can be lost at any time; "
                        "boot with iommu=pt to use it");
  }
  return "";
}

}  // namespace

absl::Status OpenRoutes(Dies& dies, const std::vector<Route>& routes, const RunConfig& config,
                        const Hooks& hooks) {
  dies.peer_access.reset();
  ASSIGN_OR_RETURN(const std::string objection, IommuObjection(routes, config, hooks));
  if (!objection.empty()) {
    if (config.comm != Comm::kPeer &&
        (ImpliedScheme(config) != Scheme::kStream || !hooks.scheme_is_asked_for)) {
      dies.machine.peer_access = absl::UnavailableError(objection);
      return absl::OkStatus();
    }
    spdlog::warn("peer access is used as asked, but {}", objection);
  }
  ASSIGN_OR_RETURN(dies.peer_access, TryPeerAccess(Pointers(dies.backends), routes, hooks.kernels_run));
  dies.machine.peer_access = dies.peer_access->status();
  return absl::OkStatus();
}

std::string AnswerLinkTest(std::string_view pairs, const Hooks& hooks) {
  CudaOptions options;
  std::vector<int> ends;  // Into options.devices.
  for (const absl::string_view number : absl::StrSplit(absl::string_view(pairs.data(), pairs.size()), ',')) {
    int ordinal = 0;
    if (!absl::SimpleAtoi(number, &ordinal) || ordinal < 0) return LinkTestAnswer::kNotTried;
    const auto known = std::find(options.devices.begin(), options.devices.end(), ordinal);
    ends.push_back(static_cast<int>(known - options.devices.begin()));
    if (known == options.devices.end()) options.devices.push_back(ordinal);
  }
  std::vector<Route> routes;
  for (size_t i = 1; i < ends.size(); i += 2) routes.push_back({ends[i - 1], ends[i]});
  const absl::StatusOr<Backends> backends = CreateCudaBackends(options);
  if (!backends.ok()) return LinkTestAnswer::kNotTried;
  const auto access = TryPeerAccess(Pointers(*backends), routes, hooks.kernels_run);
  const absl::Status& status = access.ok() ? (*access)->status() : access.status();
  // Whether access is offered is for the parent to find out.
  if (status.ok() || absl::IsUnavailable(status)) return LinkTestAnswer::kPassed;
  return absl::StrCat(LinkTestAnswer::kFailed, status.message(), "\n");
}

absl::StatusOr<Dies> OpenDies(const ModelSpec& spec, RunConfig& config, const Hooks& hooks) {
  const Watchdog watchdog(5 * hooks.driver_patience, "opening the dies", Watchdog::kDriverHung);
  RETURN_IF_ERROR(Validate(config));
  const bool listed = config.dies.kind.has_value();
  RETURN_IF_ERROR(listed ? OrderListedGpus(config) : ChooseDies(spec, config));
  RETURN_IF_ERROR(Validate(config));

  const bool cpu = config.dies.kind == DieKind::kCpu;
  const bool on_offer =
      !listed && !cpu && DieCount(config.dies) > 1 && ImpliedScheme(config) == Scheme::kAuto;
  Dies dies;
  ASSIGN_OR_RETURN(dies.backends, cpu ? OpenCpuDies(config) : OpenGpuDies(spec, config, on_offer, hooks));
  if (on_offer && dies.backends.size() == 1) {
    dies.machine = OfferedLike(*dies.backends[0], config.dies.devices.size(), hooks);
    return dies;
  }
  dies.machine.on_offer = on_offer;
  dies.machine.hosts = {ThisHost(hooks)};
  for (const auto& backend : dies.backends) dies.machine.dies.push_back(backend->info());
  dies.machine.footprint = &dies.backends[0]->footprint();
  if (!cpu && dies.backends.size() > 1 && !AvoidsPeerAccess(config)) {
    // The first two dies' link stands for the rest until the plan says which others are needed.
    RETURN_IF_ERROR(OpenRoutes(dies, {{0, 1}, {1, 0}}, config, hooks));
    if (!dies.machine.peer_access.ok())
      spdlog::warn("no peer access: {}", std::string{dies.machine.peer_access.message()});
  }
  return dies;
}

absl::StatusOr<Dies> OpenOwnDies(const ModelSpec& spec, RunConfig& config, Neighbours neighbours,
                                 const Hooks& hooks) {
  RunConfig alone = config;  // Without what must suit the dies of all ranks.
  LeaveSchemeOpen(alone);
  alone.comm = Comm::kAuto;
  if (!alone.dies.kind) {
    const Watchdog watchdog(5 * hooks.driver_patience, "opening the dies", Watchdog::kDriverHung);
    RETURN_IF_ERROR(ChooseDies(spec, alone, /*usual_cpu_dies=*/1));
  }
  if (alone.threads == 0)
    alone.threads = std::max(UsableProcessors() / neighbours.on_processors, alone.dies.cpu_dies);
  ASSIGN_OR_RETURN(Dies dies, OpenDies(spec, alone, hooks));
  config.dies = alone.dies;
  config.threads = alone.threads;
  dies.machine.hosts[0].free_bytes /= neighbours.in_memory;
  dies.machine.hosts[0].threads = config.threads;
  if (config.dies.kind != DieKind::kCpu) return dies;
  for (DieInfo& die : dies.machine.dies) die.free_bytes /= neighbours.in_memory;
  return dies;
}

}  // namespace tandem
