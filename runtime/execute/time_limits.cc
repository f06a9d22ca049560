#include "runtime/execute/time_limits.h"

#include "comm/link.h"
#include "runtime/execute/stall.h"

namespace tandem {

TimeLimits::TimeLimits(const DieInfo& die, int layers, absl::Duration timeout, absl::Duration driver_patience)
    : die_(die),
      timeout_(timeout),
      driver_patience_(driver_patience),
      cpu_stalls_(die.kind == DieKind::kCpu ? DescribeCpuStalls(layers) : std::vector<std::string>()) {}

absl::Duration TimeLimits::Patience(int rows) const { return timeout_ * TimeoutsFor(rows, rows_ahead_); }

absl::Duration TimeLimits::Limit(int rows) const {
  return Patience(rows) + absl::Seconds(times_out_ ? 1 : 0);
}

void TimeLimits::BeginOp(int layer) {
  if (step_ && !cpu_stalls_.empty()) step_->Renew(cpu_stalls_[layer - kNoLayer]);
}

std::string_view TimeLimits::Fault() const {
  if (cpu_stalls_.empty()) return Watchdog::kDriverHung;
  return cpu_stalls_.back();
}

}  // namespace tandem
