#include "runtime/plan/remedies.h"

#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/option.h"
#include "runtime/plan/cluster.h"

namespace tandem {
namespace {

struct Setup {
  const ModelSpec* spec;
  RunConfig config;
  Machine machine;
};

struct Change {
  std::string name;
  std::function<void(Setup&)> apply;
};

// Changes of one setting, the mildest first.
using Ladder = std::vector<Change>;

// Further GPUs are taken to be like the first. CPU dies divide the host's memory.
void Provide(Setup& setup, int count) {
  std::vector<DieInfo>& dies = setup.machine.dies;
  if (static_cast<int>(dies.size()) == count) return;
  if (setup.config.dies.kind != DieKind::kCpu) return dies.resize(count, DieInfo(dies[0]));
  DieInfo die = dies[0];
  die.free_bytes = die.free_bytes * dies.size() / count;
  dies.assign(count, die);
}

Ladder MoreDies(const RunConfig& config) {
  Ladder ladder;
  if (config.dies.kind == DieKind::kPartition) return ladder;
  for (int count = DieCount(config.dies) + 1; count <= RunConfig::kMaxDies; ++count) {
    const auto apply = [count](Setup& setup) {
      Provide(setup, count);
      LeaveSchemeOpen(setup.config);
      setup.config.threads = 0;
      DieSelection& dies = setup.config.dies;
      if (dies.kind == DieKind::kCpu) {
        dies.cpu_dies = count;
      } else {
        dies.devices.resize(count);
        std::iota(dies.devices.begin(), dies.devices.end(), 0);
      }
    };
    const bool scheme_given = ImpliedScheme(config) != Scheme::kAuto || !config.layer_split.empty();
    ladder.push_back({absl::StrCat("more dies (", count, " of this kind",
                                   scheme_given ? absl::StrCat(", under ", Option("scheme"), " auto)") : ")"),
                      apply});
  }
  return ladder;
}

// Each is taken to be like the last.
Ladder MoreMachines(const Machine& machine) {
  Ladder ladder;
  const size_t each = DiesOfRanks(machine).back();
  for (int more = 1; machine.dies.size() + more * each <= RunConfig::kMaxDies; ++more) {
    const auto apply = [more, each](Setup& setup) {
      Machine& cluster = setup.machine;
      for (int added = 0; added < more; ++added) {
        cluster.rank_of_die.insert(cluster.rank_of_die.end(), each, cluster.ranks());
        cluster.hosts.push_back(cluster.hosts.back());
        while (cluster.dies.size() < cluster.rank_of_die.size())
          cluster.dies.push_back(cluster.dies[cluster.dies.size() - each]);
      }
      LeaveSchemeOpen(setup.config);
    };
    ladder.push_back({absl::StrCat("more machines (", machine.ranks() + more, " ranks)"), apply});
  }
  return ladder;
}

// Those that cost least come first. A setting on auto has given way already.
std::vector<Ladder> Ladders(const RunConfig& config, const Machine& machine,
                            const std::vector<SmallerModel>& models) {
  const DieInfo& die = machine.dies[0];
  std::vector<Ladder> ladders;
  const auto offer = [&](bool applies, const std::string& name, void (*apply)(Setup&)) {
    if (applies) ladders.push_back({{name, apply}});
  };
  offer(config.die_memory > 0 && config.die_memory < die.free_bytes,
        absl::StrCat("a larger ", Option("die-memory")), [](Setup& setup) { setup.config.die_memory = 0; });
  offer(!config.layer_split.empty(), absl::StrCat("another ", Option("layer-split"), ", or none"),
        [](Setup& setup) { setup.config.layer_split.clear(); });
  offer(ImpliedScheme(config) != Scheme::kAuto && DieCount(config.dies) > 1, Option("scheme auto"),
        [](Setup& setup) {
          Provide(setup, DieCount(setup.config.dies));
          LeaveSchemeOpen(setup.config);
        });
  offer(config.chunk > 0, absl::StrCat("no ", Option("chunk")), [](Setup& setup) { setup.config.chunk = 0; });

  offer(config.cache_tokens > 0, absl::StrCat("no ", Option("cache-tokens")),
        [](Setup& setup) { setup.config.cache_tokens = 0; });

  Ladder& fewer = ladders.emplace_back();
  for (int count = config.sequences - 1; count > 0; count -= 1 + count / 32) {
    fewer.push_back({absl::StrCat("fewer sequences (", Option("parallel"), " ", count, ")"),
                     [count](Setup& setup) { setup.config.sequences = count; }});
  }
  Ladder& caches = ladders.emplace_back();
  if (config.kv == DType::kF32 || (!config.kv && config.math == Math::kExact))
    caches.push_back({Option("kv f16"), [](Setup& setup) { setup.config.kv = DType::kF16; }});
  if (config.kv != DType::kQ8_0)
    caches.push_back({Option("kv q8_0"), [](Setup& setup) { setup.config.kv = DType::kQ8_0; }});
  offer(config.context > 0, absl::StrCat("no ", Option("ctx")),
        [](Setup& setup) { setup.config.context = 0; });

  Ladder& types = ladders.emplace_back();
  for (const SmallerModel& model : models) {
    types.push_back(
        {"a smaller type (" + model.flags + ")", [&model](Setup& setup) { setup.spec = &model.spec; }});
  }
  ladders.push_back(machine.ranks() > 1 ? MoreMachines(machine) : MoreDies(config));
  offer(config.host_experts && die.kind != DieKind::kCpu, Option("host-experts auto"),
        [](Setup& setup) { setup.config.host_experts.reset(); });
  offer(config.memory == MemoryKind::kDevice && die.can_page,
        absl::StrCat(Option("memory"), " managed, which is slow"),
        [](Setup& setup) { setup.config.memory = MemoryKind::kManaged; });
  return ladders;
}

struct Outcome {
  Setup setup;
  std::string name;
  bool fits;
};

// The first change that fits; or else the last that can be planned, if any can.
std::optional<Outcome> Climb(const Ladder& ladder, const Setup& from) {
  std::optional<Outcome> outcome;
  for (const Change& change : ladder) {
    Setup setup = from;
    change.apply(setup);
    const absl::StatusOr<Plan> plan = DraftPlan(*setup.spec, setup.config, setup.machine);
    if (!plan.ok()) continue;
    outcome = {std::move(setup), change.name, plan->fit.ok()};
    if (!outcome->fits) continue;
    if (outcome->setup.config.context == 0 && plan->config.context < BasicContext(*from.spec))
      absl::StrAppend(&outcome->name, ", for a context of ", plan->config.context);
    break;
  }
  return outcome;
}

// Empty if even all of them are not enough.
std::vector<std::string> ClimbAll(const std::vector<Ladder>& ladders, Setup setup) {
  std::vector<std::string> names;
  for (const Ladder& ladder : ladders) {
    std::optional<Outcome> outcome = Climb(ladder, setup);
    if (!outcome) continue;
    names.push_back(outcome->name);
    if (outcome->fits) return names;
    setup = std::move(outcome->setup);
  }
  return {};
}

}  // namespace

std::string DescribeRemedies(const ModelSpec& spec, const RunConfig& config, const Machine& machine,
                             int largest_context, const SmallerModels& smaller) {
  const std::vector<SmallerModel> models = smaller ? smaller() : std::vector<SmallerModel>();
  const std::vector<Ladder> ladders = Ladders(config, machine, models);
  const Setup given = {&spec, config, machine};
  std::vector<std::string> enough;
  for (const Ladder& ladder : ladders) {
    const std::optional<Outcome> outcome = Climb(ladder, given);
    if (outcome && outcome->fits && outcome->setup.config.context == config.context)
      enough.push_back(outcome->name);
  }

  std::string text;
  if (!enough.empty()) {
    text = absl::StrCat("It fits with", enough.size() > 1 ? " any one of" : "", ": ",
                        absl::StrJoin(enough, "; "), ". ");
  } else if (largest_context == 0) {
    const std::vector<std::string> together = ClimbAll(ladders, given);
    text = together.empty()
               ? "No setting makes room for it. "
               : absl::StrCat("It fits with all of these together: ", absl::StrJoin(together, "; "), ". ");
  }
  if (!smaller) text += "A smaller file of the model may fit: 'tandem plan' tells which type. ";
  return text + (largest_context > 0
                     ? absl::StrCat("The largest context that fits is ", Option("ctx"), " ", largest_context)
                     : absl::StrCat("No ", Option("ctx"), " fits"));
}

}  // namespace tandem
