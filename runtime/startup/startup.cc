#include "runtime/startup/startup.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "absl/time/clock.h"
#include "kernels/base/option.h"
#include "kernels/base/status.h"
#include "kernels/cuda/cuda_backend.h"
#include "runtime/engine_internals.h"
#include "runtime/execute/die_group.h"
#include "runtime/execute/follower.h"
#include "runtime/execute/leader.h"
#include "runtime/plan/cost.h"
#include "runtime/plan/lower.h"
#include "runtime/startup/cluster.h"
#include "runtime/startup/context_warning.h"
#include "runtime/startup/linker.h"
#include "runtime/startup/loader.h"
#include "runtime/startup/read_rate.h"
#include "runtime/startup/warm_up.h"

namespace tandem {

// Fills in a DieGroup.
class Startup {
 public:
  Startup(ModelSpec spec, const Hooks& hooks) : group_(new DieGroup(std::move(spec), hooks)) {}

  // Other ranks hear of an error before the dies are closed, which can take a while.
  absl::StatusOr<std::unique_ptr<DieGroup>> Run(const Checkpoint& checkpoint, const RunConfig& config,
                                                const Progress& progress) && {
    absl::Status status = Start(checkpoint, config, progress);
    if (status.ok()) return std::move(group_);
    if (hooks_.world == nullptr) return status;
    hooks_.world->Fail(status);
    return hooks_.world->failure();
  }

 private:
  absl::Status Start(const Checkpoint& checkpoint, RunConfig config, const Progress& progress) {
    if (hooks_.world != nullptr) {
      RETURN_IF_ERROR(CompareModels(*hooks_.world, checkpoint));
      ASSIGN_OR_RETURN(config, ShareConfig(*hooks_.world, config));
    }
    RETURN_IF_ERROR(Open(config));
    if (config.recording != Recording::kOff) RETURN_IF_ERROR(MeasureReading());
    RETURN_IF_ERROR(Allocate());
    RETURN_IF_ERROR(Load(progress));
    if (plan_.arrangement.streaming && !config.stream_share) RETURN_IF_ERROR(MeasureStreaming());
    RETURN_IF_ERROR(WarmUp(*group_, plan_.capacity, hooks_));
    RETURN_IF_ERROR(Summarize());
    RETURN_IF_ERROR(checkpoint.CheckUnchanged());
    return group_->MeetRanks();
  }

  absl::Status Open(const RunConfig& config);
  absl::Status MeasureReading();
  absl::Status Allocate();
  void Assign(const Arrangement& arrangement);
  absl::Status Load(const Progress& progress);
  absl::Status MeasureStreaming();
  absl::Status Summarize();

  std::unique_ptr<DieGroup> group_;
  ModelSpec& spec_ = group_->spec_;
  const Hooks& hooks_ = group_->hooks_;
  EngineInfo& info_ = group_->info_;
  Dies& dies_ = group_->dies_;
  const Ranks& ranks_ = dies_.ranks;
  std::vector<std::unique_ptr<Executor>>& executors_ = group_->executors_;
  std::optional<Workers>& workers_ = group_->workers_;
  Plan plan_;
};

absl::Status Startup::Open(const RunConfig& config) {
  RunConfig with_dies = config;
  const bool alone = hooks_.world == nullptr;
  ASSIGN_OR_RETURN(dies_,
                   alone ? OpenDies(spec_, with_dies, hooks_) : OpenRankDies(spec_, with_dies, hooks_));
  ASSIGN_OR_RETURN(plan_,
                   alone ? MakePlan(spec_, with_dies, dies_.machine) : PlanRanks(spec_, with_dies, dies_));
  for (const std::string& choice : plan_.choices) spdlog::info("auto: {}", choice);
  RETURN_IF_ERROR(plan_.fit);
  info_.config = plan_.config;
  info_.ranks = dies_.machine.ranks();
  info_.vocabulary = spec_.vocabulary;
  if (ranks_.own == 0) WarnOfLongContext(spec_, info_.config.context);
  if (plan_.dies.size() < dies_.backends.size()) {
    dies_.peer_access.reset();
    dies_.backends.resize(plan_.dies.size());
  }

  for (size_t die = 0; die < plan_.dies.size(); ++die) info_.dies.push_back({dies_.machine.dies[die]});

  std::vector<Backend*> backends;
  for (const auto& backend : dies_.backends) {
    const int index = ranks_.first_own() + static_cast<int>(backends.size());
    executors_.push_back(std::make_unique<Executor>(spec_, info_.config, hooks_, index, *backend));
    if (hooks_.opened) hooks_.opened(index, *backend);
    backends.push_back(backend.get());
  }
  {
    const Watchdog watchdog(hooks_.driver_patience, "starting the dies", Watchdog::kDriverHung);
    RETURN_IF_ERROR(workers_.emplace(backends).Start());
  }
  ASSIGN_OR_RETURN(Transports ends, LinkDies(plan_, dies_, *workers_, hooks_, info_.config));
  if (!ends.empty()) info_.route = ends[0]->DescribeRoute();
  if (!info_.route.empty()) spdlog::info("route: {}", info_.route);
  for (size_t die = 0; die < ends.size(); ++die) executors_[die]->Connect(std::move(ends[die]));
  return absl::OkStatus();
}

// Before the model takes the memory. All dies read at once, as under `tp`, since some share their memory.
absl::Status Startup::MeasureReading() {
  std::vector<std::optional<ReadTest>> tests(info_.dies.size());
  RETURN_IF_ERROR(group_->OnAllDies([&](Executor& die) -> absl::Status {
    const Watchdog watchdog(hooks_.driver_patience, die.backend().info().name, Watchdog::kDriverHung);
    const DiePlan& plan = plan_.dies[die.index()];
    ASSIGN_OR_RETURN(
        tests[die.index()],
        ReadTest::Create(die.backend(), plan.capacity_bytes - plan.overhead_bytes - plan.link_bytes,
                         [&] { return die.Finish(); }));
    return absl::OkStatus();
  }));
  RETURN_IF_ERROR(group_->OnAllDies([&](Executor& die) -> absl::Status {
    const Watchdog watchdog(hooks_.driver_patience, die.backend().info().name, Watchdog::kDriverHung);
    ASSIGN_OR_RETURN(info_.dies[die.index()].memory_gb_per_s,
                     tests[die.index()]->GbPerS([&] { return die.Finish(); }));
    return absl::OkStatus();
  }));
  return ranks_.world != nullptr ? ShareReadRates(ranks_, info_.dies) : absl::OkStatus();
}

absl::Status Startup::Allocate() {
  const std::vector<Program> sizes =
      Lower(spec_, Placement(spec_, plan_.arrangement), plan_.capacity, *dies_.machine.footprint);
  RETURN_IF_ERROR(group_->OnAllDies([&](Executor& die) {
    return die.Allocate(sizes[die.index()].bytes, plan_.dies[die.index()].paged_bytes);
  }));
  Assign(plan_.arrangement);
  return absl::OkStatus();
}

void Startup::Assign(const Arrangement& arrangement) {
  std::vector<Regions<std::byte*>> addresses(info_.dies.size());
  for (const auto& die : executors_) addresses[die->index()] = die->addresses();
  std::vector<Program> programs =
      Lower(spec_, Placement(spec_, arrangement), plan_.capacity, *dies_.machine.footprint, addresses);
  group_->holdings_.clear();
  for (const Program& program : programs) {
    group_->holdings_.push_back(
        {program.page_bytes, program.ring_page_bytes, program.state_bytes, program.head.target_count > 0});
  }
  for (const auto& die : executors_) die->Assign(std::move(programs[die->index()]));
}

// Every die has finished loading when this returns, which publishes its weights to a die that helps.
absl::Status Startup::Load(const Progress& progress) {
  if (info_.config.memory == MemoryKind::kManaged && dies_.backends[0]->info().can_page) {
    const absl::Time start = absl::Now();
    RETURN_IF_ERROR(group_->OnAllDies([](Executor& die) {
      const Watchdog watchdog(absl::Minutes(5), die.backend().info().name, Watchdog::kDriverHung);
      RETURN_IF_ERROR(die.backend().SettleWeights());
      return die.backend().Finish(absl::OkStatus);
    }));
    info_.migration_ms = absl::ToDoubleMilliseconds(absl::Now() - start);
    spdlog::info("the managed weights' pages moved to their dies in {:.1f} ms at start-up",
                 *info_.migration_ms);
  }
  std::mutex mutex;
  size_t total = 0;
  size_t done = 0;
  for (const auto& die : executors_) total += BytesToLoad(die->program());
  RETURN_IF_ERROR(group_->OnAllDies([&](Executor& die) {
    return LoadWeights(spec_, die.program(), die.backend(), [&](size_t bytes) {
      const std::lock_guard<std::mutex> lock(mutex);
      done += bytes;
      if (progress) progress("loading", done, total);
    });
  }));
  const auto embeds = [](const auto& die) {
    const Program& program = die->program();
    return program.takes_embedding || program.mtp || program.input.embeddings != nullptr;
  };
  if (std::none_of(executors_.begin(), executors_.end(), embeds))  // As on a rank with later stages.
    spec_.embedding.rows = spec_.layer_embedding.rows = 0;
  DetachFromFiles(spec_);
  return absl::OkStatus();
}

// Both dies work on the head at once, half each: one from its own memory, the other across the link.
absl::Status Startup::MeasureStreaming() {
  Arrangement arrangement = plan_.arrangement;
  arrangement.streaming = {/*share=*/0.5, /*min_bytes=*/0};
  Assign(arrangement);
  double gb_per_s[2] = {};
  RETURN_IF_ERROR(group_->OnAllDies([&](Executor& die) -> absl::Status {
    ASSIGN_OR_RETURN(gb_per_s[die.index()], MeasureLastProduct(die));
    return absl::OkStatus();
  }));
  const size_t owner = arrangement.stage_layers.size() - 1;
  const double local = gb_per_s[owner];
  const double remote = gb_per_s[1 - owner];
  arrangement.streaming = StreamingFor(local, remote, dies_.backends[0]->info().kind, info_.config.comm);
  Assign(arrangement);
  plan_.arrangement = arrangement;
  Predict(spec_, dies_.machine, plan_);
  info_.config.stream_share = arrangement.streaming->share;
  info_.stream.local_gb_per_s = local;
  info_.stream.remote_gb_per_s = remote;
  spdlog::info(
      "auto: {} {:.3f} for products above {} KiB (measured: the matvec reads {:.1f} GB/s locally and {:.1f} "
      "from the other die)",
      Option("stream-share"), arrangement.streaming->share, arrangement.streaming->min_bytes >> 10, local,
      remote);
  return absl::OkStatus();
}

absl::Status Startup::Summarize() {
  const DieSelection& selection = info_.config.dies;
  std::vector<GpuInfo> gpus;
  if (selection.kind != DieKind::kCpu) {
    ASSIGN_OR_RETURN(gpus, ListGpus());
  }
  info_.bytes_per_token = plan_.bytes_per_token;
  info_.stream.remote_bytes = plan_.remote_bytes_per_token;
  info_.stream.handoffs = plan_.handoffs_per_token;
  for (int die = 0; die < static_cast<int>(info_.dies.size()); ++die) {
    const DiePlan& planned = plan_.dies[die];
    const DieInfo& info = dies_.machine.dies[die];
    const size_t link_bytes = LinkBytes(info_.config.comm, info.kind, plan_.links, die);
    const size_t fragment_bytes = info_.config.graphs == Graphs::kFragments ? planned.fragment_bytes : 0;
    DieUsage& usage = info_.dies[die];
    usage = {info,
             planned.weight_bytes,
             planned.cache_bytes,
             planned.work_bytes + link_bytes,
             planned.total_bytes - planned.link_bytes + link_bytes + fragment_bytes,
             "",
             usage.memory_gb_per_s};
    if (info_.ranks > 1) usage.rank = ranks_.of_die[die];
    if (!gpus.empty() && ranks_.IsOwn(die)) {  // Sensors would take another machine's address for one here.
      const int own = info.kind == DieKind::kCuda ? die - ranks_.first_own() : 0;
      usage.pci_address = gpus[selection.devices[own]].pci_address;
    }
    const DieGroup::Holdings& held = group_->holdings_[die];
    info_.state_bytes += held.state_bytes;
    info_.ring_page_bytes += held.ring_page_bytes;
    info_.page_bytes += held.page_bytes;
    spdlog::info("{}: weights {} MiB, caches {} MiB, work space {} MiB", info.name, usage.weight_bytes >> 20,
                 usage.cache_bytes >> 20, usage.work_bytes >> 20);
    if (planned.host_bytes > 0)
      spdlog::info("{}: experts in host memory {} MiB", info.name, planned.host_bytes >> 20);
  }
  info_.pages = plan_.capacity.pages;
  const Ring& ring = plan_.capacity.ring;
  info_.window = ring.window;
  info_.ring_pages = ring.pages;
  info_.snapshot_bytes = info_.state_bytes + ring.MostWindowPages() * info_.ring_page_bytes;
  info_.rewindable = info_.snapshot_bytes == 0;
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Engine>> StartEngine(const Checkpoint& checkpoint, const RunConfig& config,
                                                    const Progress& progress, const Hooks& hooks) {
  if (hooks.world == nullptr) RETURN_IF_ERROR(Validate(config));
  ASSIGN_OR_RETURN(ModelSpec spec, DescribeModel(checkpoint));
  ASSIGN_OR_RETURN(std::unique_ptr<DieGroup> dies,
                   Startup(std::move(spec), hooks).Run(checkpoint, config, progress));
  if (hooks.world != nullptr) return EngineInternals::Over(LeadRanks(std::move(dies)));
  return EngineInternals::Over(std::move(dies));
}

absl::Status FollowEngine(absl::FunctionRef<absl::StatusOr<Checkpoint>()> open, const RunConfig& config,
                          const Hooks& hooks) {
  std::unique_ptr<DieGroup> dies;
  {
    ASSIGN_OR_RETURN(const Checkpoint checkpoint, open());
    ASSIGN_OR_RETURN(ModelSpec spec, DescribeModel(checkpoint));
    ASSIGN_OR_RETURN(dies, Startup(std::move(spec), hooks).Run(checkpoint, config, {}));
  }
  hooks.world->Fail(FollowOrders(*dies));
  return hooks.world->failure();
}

}  // namespace tandem
