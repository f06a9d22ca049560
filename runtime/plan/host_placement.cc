#include "runtime/plan/host_placement.h"

#include <algorithm>
#include <limits>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "runtime/plan/cluster.h"
#include "runtime/plan/cost.h"
#include "runtime/plan/host_lowering.h"

namespace tandem {
namespace {

// The first count from 1 to `most` that is `enough`, or else most + 1.
int FirstEnough(int most, absl::FunctionRef<bool(int)> enough) {
  int too_few = 0;
  for (++most; most - too_few > 1;) {
    const int middle = (too_few + most) / 2;
    (enough(middle) ? most : too_few) = middle;
  }
  return most;
}

}  // namespace

int MoeLayers(const ModelSpec& spec) {
  return static_cast<int>(std::count_if(spec.layers.begin(), spec.layers.end(),
                                        [](const Layer& layer) { return MoeOf(layer) != nullptr; }));
}

std::vector<int> SpreadHostLayers(const ModelSpec& spec, int count) {
  const int all = MoeLayers(spec);
  std::vector<int> layers;
  int seen = 0;
  for (int layer = 0; layer < static_cast<int>(spec.layers.size()); ++layer) {
    if (MoeOf(spec.layers[layer]) == nullptr) continue;
    if (++seen * count / all > static_cast<int>(layers.size())) layers.push_back(layer);
  }
  return layers;
}

// The dies of a group work at once, and stages in turn, while the threads of the others watch their dies.
int HostThreadsPerDie(const RunConfig& config, const Machine& machine, int rank) {
  int dies = DiesOfRanks(machine)[rank];
  if (machine.ranks() == 1) dies = config.scheme == Scheme::kSingle ? 1 : DieCount(config.dies);
  const int threads = config.threads > 0 ? config.threads : machine.hosts[rank].threads;
  const int at_once = std::min(GroupSize(config), dies);
  return std::max(1, (threads - (dies - at_once)) / at_once);
}

int LeastHostThreads(const RunConfig& config, const Machine& machine) {
  int least = std::numeric_limits<int>::max();
  for (int rank = 0; rank < machine.ranks(); ++rank)
    least = std::min(least, HostThreadsPerDie(config, machine, rank));
  return least;
}

absl::Status CheckHostMemory(const ModelSpec& spec, const Machine& machine, const MemoryPlan& plan) {
  if (HostBytes(plan.dies) == 0) return absl::OkStatus();
  std::vector<size_t> needed(machine.ranks(), spec.embedding.bytes());
  for (int index = 0; index < static_cast<int>(plan.dies.size()); ++index) {
    const DiePlan& die = plan.dies[index];
    needed[machine.RankOf(index)] +=
        die.host_bytes + (machine.dies[index].kind == DieKind::kCpu ? die.total_bytes : 0);
  }
  for (int rank = 0; rank < machine.ranks(); ++rank) {
    const size_t free_bytes = machine.hosts[rank].free_bytes;
    if (needed[rank] <= free_bytes) continue;
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the model does not fit in host memory either: with the experts of %d layers the "
        "host%s needs %d MiB, and has %d MiB free.",
        plan.arrangement.host_layers.size(), machine.ranks() > 1 ? absl::StrCat(" of rank ", rank) : "",
        CeilDiv(needed[rank], size_t{1} << 20), free_bytes >> 20));
  }
  return absl::OkStatus();
}

int ChooseHostLayers(const ModelSpec& spec, RunConfig config, const Machine& machine,
                     const std::vector<Comm>& comms, const ContextGoals& context) {
  const int all = MoeLayers(spec);
  // CPU dies are in host memory already, and managed memory was asked for as the way to hold what does not
  // fit.
  if (all == 0 || machine.dies[0].kind == DieKind::kCpu || config.memory == MemoryKind::kManaged) return 0;
  const MemoryPlanner planner(spec, config, machine, comms);
  const auto plan = [&](int layers, int tokens) {
    config.host_experts = layers;
    return planner.ForContext(tokens);
  };
  if (plan(0, context.useful).fits()) return 0;

  const auto holds = [&](int layers) {
    config.host_experts = layers;
    return planner.Holds(context.wanted);
  };
  const int for_whole_chunk = holds(all) ? FirstEnough(all - 1, holds) : all;

  // Fewer layers leave room only for a shorter chunk. Between stages that can be a gain, as they overlap
  // sooner.
  const auto fits = [&](int layers) { return plan(layers, context.wanted).fits(); };
  const auto prompt_rate = [&](int layers) {
    MemoryPlan memory = plan(layers, context.wanted);
    Plan trial = PlanOf(std::move(memory), config, machine, comms);
    // Many threads may promise to beat the bus, but that is too unsure to give up fetching for.
    trial.capacity.host_threads = std::min(trial.capacity.host_threads, Host().threads);
    Predict(spec, machine, trial);
    return trial.predicted_prefill_tokens_per_s;
  };
  const int fewest = FirstEnough(for_whole_chunk - 1, fits);
  const bool gains =
      fewest < for_whole_chunk && prompt_rate(fewest) > kAboutEqual * prompt_rate(for_whole_chunk);
  const int needed = gains ? fewest : for_whole_chunk;
  const auto overfills = [&](int layers) {
    return !CheckHostMemory(spec, machine, plan(layers, context.least)).ok();
  };
  const int held = overfills(needed) ? FirstEnough(needed, overfills) - 1 : needed;
  return plan(held, context.least).fits() ? held : needed;
}

}  // namespace tandem
