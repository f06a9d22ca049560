// Turns the readings of unrelated clocks into one trace. It touches no device.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "runtime/trace/marks.h"
#include "runtime/trace/trace.h"

namespace tandem {

// The host's work on one layer's experts, in nanoseconds since it got their inputs. All 0 if it had none.
struct HostTimes {
  uint64_t up_begin = 0;
  uint64_t down_begin = 0;
  uint64_t end = 0;
  size_t up_bytes = 0;  // As Interval::weight_bytes.
  size_t down_bytes = 0;
};

// An interval as it ran, in nanoseconds of its die's clock.
struct TimedInterval {
  const Interval* interval = nullptr;
  uint64_t begin = 0;
  uint64_t end = 0;
  bool starts_step = false;  // The die was idle before it.
  HostTimes host = {};       // Of one of OpKind::kFromHost.
};
using DieLog = std::vector<TimedInterval>;

// Fills in `trace.dies` and `trace.host`, reusing their memory. Only differences of one die's readings are
// used, and the dies are aligned at the ends of exchanges. If coarse or fast clocks show more than
// `trace.ms`, all times shrink to fit.
void Analyze(absl::Span<const DieLog* const> logs, int layers, StepTrace& trace);

}  // namespace tandem
