#include "runtime/plan/profiles.h"

#include "absl/strings/str_cat.h"
#include "kernels/cuda/scratch.h"

namespace tandem {
namespace {

constexpr Profile kProfiles[] = {
    {"k80", "Tesla K80", 11441, 13, 4, 0.745, 150, 1.5, 512, false},
    {"m40", "Tesla M40 24GB", 22945, 24, 4, 1.112, 180, 3.4, 512, false},
    {"p40", "Tesla P40", 22919, 30, 4, 1.531, 217, 5.9, 512, true},
    {"p100", "Tesla P100-PCIE-16GB", 16280, 56, 2, 1.329, 586, 4.8, 512, true},
    {"v100", "Tesla V100-PCIE-16GB", 16160, 80, 4, 1.380, 718, 48, 2048, true, true},
};

}  // namespace

absl::Span<const Profile> Profiles() { return kProfiles; }

Machine ProfileMachine(const Profile& profile, const std::vector<int>& devices) {
  Machine machine;
  machine.footprint = &cuda::CudaFootprint();
  machine.schedulers = profile.schedulers;
  for (const int device : devices) {
    DieInfo& die = machine.dies.emplace_back();
    die.kind = DieKind::kCuda;
    die.name = absl::StrCat(profile.card, " (cuda:", device, ")");
    die.multiprocessors = profile.multiprocessors;
    die.free_bytes = profile.memory_mib << 20;
    die.overhead_bytes = cuda::OverheadBytes(die.multiprocessors, /*sharers=*/1);
    die.can_page = profile.can_page;
    die.prefill_rows = profile.prefill_rows;
    die.read_gb_per_s = profile.read_gb_per_s;
    die.launch_us = 5;
    die.prefill_tflops = profile.prefill_tflops;
    die.half_blas = profile.half_blas;
    die.gigahertz = profile.gigahertz;
  }
  return machine;
}

Machine K80Machine(const std::vector<int>& devices) { return ProfileMachine(kProfiles[0], devices); }

void LimitArithmetic(const RunConfig& config, Machine& machine) {
  // Half of what 64 lanes can do, the fewest in a multiprocessor that has tensor cores.
  constexpr double kFloatTflopsPerGigahertz = 0.064;
  for (DieInfo& die : machine.dies) {
    const bool had_halves = die.half_blas;
    die.LimitArithmetic(config.math, static_cast<int>(config.kernels));
    if (had_halves && !die.half_blas)
      die.prefill_tflops = kFloatTflopsPerGigahertz * die.multiprocessors * die.gigahertz;
    if (config.kernels == KernelSet::kKepler) die.prefill_rows = kProfiles[0].prefill_rows;
  }
}

}  // namespace tandem
