#include "runtime/plan/gpu_choice.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/option.h"
#include "runtime/plan/planner.h"
#include "runtime/plan/profiles.h"

namespace tandem {
namespace {

using PciPath = std::vector<std::string>;

// From the host bridge down: {"pci0000:00", root port, a switch's upstream port, its downstream port, GPU}.
// Empty if the system does not say.
PciPath PathOf(const GpuInfo& gpu, const std::string& pci_devices) {
  if (gpu.pci_address.empty()) return {};
  std::error_code error;
  const std::filesystem::path target =
      std::filesystem::canonical(pci_devices + "/" + absl::AsciiStrToLower(gpu.pci_address), error);
  PciPath path;
  for (const std::filesystem::path& part : target) {
    const std::string name = part.string();
    if (!path.empty() || (absl::StartsWith(name, "pci") && absl::StrContains(name, ":")))
      path.push_back(name);
  }
  return path;
}

bool ShareSwitch(const PciPath& a, const PciPath& b) {
  constexpr size_t kDepthBehindSwitch = 5;
  return a.size() >= kDepthBehindSwitch && a.size() == b.size() &&
         std::equal(a.begin(), a.end() - 2, b.begin());
}

// Whether such dies hold the model and a useful context, when little else is on them.
bool Holds(const GpuInfo& gpu, const ModelSpec& spec, RunConfig config) {
  Machine machine = K80Machine(config.dies.devices);  // Its rates have no bearing on what fits.
  for (DieInfo& die : machine.dies) {
    die.free_bytes = gpu.total_bytes;
    die.overhead_bytes = gpu.total_bytes / 32;
  }
  if (config.context == 0) config.context = BasicContext(spec);
  config.host_experts = config.host_experts.value_or(0);  // Another GPU is faster.
  const absl::StatusOr<Plan> plan = DraftPlan(spec, config, machine);
  return !plan.ok() || plan->fit.ok();  // More dies would not mend an error.
}

// The fewest of `candidates` that hold the model, or else the most that the settings allow.
std::vector<int> TakeFewest(const std::vector<int>& candidates, const GpuInfo& gpu, const ModelSpec& spec,
                            RunConfig config) {
  const int most = config.scheme == Scheme::kSingle
                       ? 1
                       : std::min<int>(RunConfig::kMaxDies, static_cast<int>(candidates.size()));
  const int least = std::min(2, most);
  std::vector<int> taken(candidates.begin(), candidates.begin() + least);
  config.dies.kind = DieKind::kCuda;
  for (int count = least; count <= most; ++count) {
    config.dies.devices.assign(candidates.begin(), candidates.begin() + count);
    if (!Validate(config).ok()) continue;
    taken = config.dies.devices;
    if (count == most || Holds(gpu, spec, config)) break;
  }
  return taken;
}

}  // namespace

std::string SharedSwitch(const GpuInfo& a, const GpuInfo& b, const std::string& pci_devices) {
  const PciPath path = PathOf(a, pci_devices);
  return ShareSwitch(path, PathOf(b, pci_devices)) ? path[path.size() - 3] : "";
}

std::vector<int> OrderByTopology(const std::vector<GpuInfo>& gpus, const std::string& pci_devices) {
  const size_t count = gpus.size();
  std::vector<PciPath> paths(count);
  std::vector<size_t> board(count);  // The first die of the same board or switch.
  for (size_t die = 0; die < count; ++die) {
    paths[die] = PathOf(gpus[die], pci_devices);
    size_t first = 0;
    while (gpus[first].board != gpus[die].board && !ShareSwitch(paths[first], paths[die])) ++first;
    board[die] = first == die ? die : board[first];
  }

  // For each step down to its board, the first die that is reached by the same steps.
  const auto branches = [&](const PciPath& path) {
    std::vector<ptrdiff_t> firsts;
    for (auto end = path.begin(); end != path.end(); ++end) {
      firsts.push_back(
          std::find_if(paths.begin(), paths.end(),
                       [&](const PciPath& other) {
                         return std::mismatch(path.begin(), path.end(), other.begin(), other.end()).first >
                                end;
                       }) -
          paths.begin());
    }
    return firsts;
  };
  std::vector<std::tuple<ptrdiff_t, std::vector<ptrdiff_t>, size_t, size_t>> keys;
  keys.reserve(count);
  for (size_t die = 0; die < count; ++die) {
    keys.emplace_back(std::count(board.begin(), board.end(), board[die]) % 2, branches(paths[board[die]]),
                      board[die], die);
  }
  std::sort(keys.begin(), keys.end());
  std::vector<int> ordinals;
  ordinals.reserve(count);
  for (const auto& key : keys) ordinals.push_back(gpus[std::get<3>(key)].ordinal);
  return ordinals;
}

absl::StatusOr<GpuChoice> ChooseGpus(const std::vector<GpuInfo>& gpus, const ModelSpec& spec,
                                     const RunConfig& config, const std::string& pci_devices) {
  // The kind of GPU with the most memory in all is the one that was bought for computing.
  std::map<std::string, size_t> memory_by_name;
  for (const GpuInfo& gpu : gpus) {
    if (gpu.has_code) memory_by_name[gpu.name] += gpu.total_bytes;
  }
  if (memory_by_name.empty()) {
    return absl::UnavailableError(
        absl::StrCat("this build has no code for the ", gpus[0].name, " (sm_", gpus[0].capability,
                     "); run tools/start.sh to build for it, or use ", Option("dies"), " cpu:2"));
  }
  const std::string& name =
      std::max_element(memory_by_name.begin(), memory_by_name.end(), [](auto& a, auto& b) {
        return a.second < b.second;
      })->first;

  std::vector<GpuInfo> alike;
  std::copy_if(gpus.begin(), gpus.end(), std::back_inserter(alike),
               [&](const GpuInfo& gpu) { return gpu.name == name && gpu.has_code; });
  const GpuInfo& smallest =
      *std::min_element(alike.begin(), alike.end(),
                        [](const GpuInfo& a, const GpuInfo& b) { return a.total_bytes < b.total_bytes; });
  GpuChoice choice;
  choice.devices = TakeFewest(OrderByTopology(alike, pci_devices), smallest, spec, config);
  choice.reason = absl::StrCat(choice.devices.size(), " x ", name);
  for (const GpuInfo& gpu : gpus) {
    if (std::count(choice.devices.begin(), choice.devices.end(), gpu.ordinal) > 0) continue;
    const char* why = gpu.name == name ? "not needed" : "a different GPU";
    absl::StrAppend(&choice.reason, "; left out cuda:", gpu.ordinal, ", ", gpu.name, ": ",
                    gpu.has_code ? why : "this build has no code for it");
  }
  return choice;
}

}  // namespace tandem
