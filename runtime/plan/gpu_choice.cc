#include "runtime/plan/gpu_choice.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "kernels/base/arithmetic.h"

namespace tandem {

absl::StatusOr<GpuChoice> ChooseGpus(const std::vector<GpuInfo>& gpus, size_t weight_bytes, bool only_one) {
  // The kind of GPU with the most memory in all is the one that was bought for computing.
  std::map<std::string, size_t> memory_by_name;
  std::map<int, int> dies_on_board;
  for (const GpuInfo& gpu : gpus) {
    if (gpu.has_code) memory_by_name[gpu.name] += gpu.total_bytes;
    ++dies_on_board[gpu.board];
  }
  if (memory_by_name.empty()) {
    return absl::UnavailableError(absl::StrCat("this build has no code for the ", gpus[0].name, " (sm_",
                                               gpus[0].capability,
                                               "); run tools/start.sh to build for it, or use --dies cpu:2"));
  }
  const std::string& name =
      std::max_element(memory_by_name.begin(), memory_by_name.end(), [](auto& a, auto& b) {
        return a.second < b.second;
      })->first;

  std::vector<GpuInfo> taken;
  std::copy_if(gpus.begin(), gpus.end(), std::back_inserter(taken),
               [&](const GpuInfo& gpu) { return gpu.name == name; });
  const auto order = [&](const GpuInfo& gpu) {
    return std::tuple(-dies_on_board[gpu.board], gpu.board, gpu.ordinal);
  };
  std::sort(taken.begin(), taken.end(),
            [&](const GpuInfo& a, const GpuInfo& b) { return order(a) < order(b); });
  const size_t room_for_weights = taken[0].total_bytes / 8 * 7;
  const size_t needed = only_one ? 1 : std::max<size_t>(2, CeilDiv(weight_bytes, room_for_weights));
  taken.resize(std::min(needed, taken.size()));

  GpuChoice choice = {{}, absl::StrCat(taken.size(), " x ", name)};
  for (const GpuInfo& gpu : taken) choice.devices.push_back(gpu.ordinal);
  for (const GpuInfo& gpu : gpus) {
    if (std::count(choice.devices.begin(), choice.devices.end(), gpu.ordinal) > 0) continue;
    const char* why = gpu.name == name ? "not needed" : "a different GPU";
    absl::StrAppend(&choice.reason, "; left out cuda:", gpu.ordinal, ", ", gpu.name, ": ",
                    gpu.has_code ? why : "this build has no code for it");
  }
  return choice;
}

}  // namespace tandem
