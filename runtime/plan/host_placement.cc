#include "runtime/plan/host_placement.h"

#include <algorithm>

#include "absl/strings/str_format.h"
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
int HostThreadsPerDie(const RunConfig& config, const Machine& machine) {
  const int threads = config.threads > 0 ? config.threads : machine.host.threads;
  const int dies = config.scheme == Scheme::kSingle ? 1 : DieCount(config.dies);
  return std::max(1, (threads - (dies - GroupSize(config))) / GroupSize(config));
}

absl::Status CheckHostMemory(const ModelSpec& spec, const Machine& machine, const MemoryPlan& plan) {
  if (plan.host_bytes() == 0) return absl::OkStatus();
  size_t needed = plan.host_bytes() + spec.embedding.bytes();
  if (machine.dies[0].kind == DieKind::kCpu) {
    for (const DiePlan& die : plan.dies) needed += die.total_bytes;
  }
  if (needed <= machine.host.free_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the model does not fit in host memory either: with the experts of %d layers the host needs "
      "%d MiB, and has %d MiB free.",
      plan.arrangement.host_layers.size(), CeilDiv(needed, size_t{1} << 20), machine.host.free_bytes >> 20));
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
  const int needed = std::min(all, FirstEnough(all, holds));
  const auto overfills = [&](int layers) {
    return !CheckHostMemory(spec, machine, plan(layers, context.least)).ok();
  };
  const int held = overfills(needed) ? FirstEnough(needed, overfills) - 1 : needed;
  return plan(held, context.least).fits() ? held : needed;
}

}  // namespace tandem
