// Cards that can be planned for without being there.
#pragma once

#include <vector>

#include "absl/types/span.h"
#include "runtime/plan/planner.h"

namespace tandem {

// One die of a card, with ECC on. No rate was measured; docs/planning.md says how each was derived.
struct Profile {
  const char* name;  // For --profile.
  const char* card;
  size_t memory_mib;
  int multiprocessors;
  int schedulers;  // Of each.
  double gigahertz;
  double read_gb_per_s;
  double prefill_tflops;
  int prefill_rows;
  bool can_page;
  bool half_blas = false;
};

absl::Span<const Profile> Profiles();

// Idle dies with these ordinals, and working peer access over PCIe.
Machine ProfileMachine(const Profile& profile, const std::vector<int>& devices);
Machine K80Machine(const std::vector<int>& devices);

// Takes from GPUs that are only described what config.math and config.kernels would from real ones.
void LimitArithmetic(const RunConfig& config, Machine& machine);

}  // namespace tandem
