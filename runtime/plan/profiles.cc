#include "runtime/plan/profiles.h"

#include "absl/strings/str_cat.h"
#include "kernels/cuda/scratch.h"

namespace tandem {

Machine K80Machine(const std::vector<int>& devices) {
  Machine machine;
  machine.footprint = &cuda::CudaFootprint();
  for (const int device : devices) {
    DieInfo& die = machine.dies.emplace_back();
    die.kind = DieKind::kCuda;
    die.name = absl::StrCat("Tesla K80 (cuda:", device, ")");
    die.multiprocessors = 13;
    die.free_bytes = size_t{11441} << 20;
    die.overhead_bytes = cuda::OverheadBytes(die.multiprocessors, /*sharers=*/1);
    die.can_page = false;
    die.prefill_rows = 512;
    die.read_gb_per_s = 150;
    die.launch_us = 5;
    die.prefill_tflops = 1.5;
    die.gigahertz = 0.745;
  }
  return machine;
}

}  // namespace tandem
