// Turns the readings of unrelated clocks into one trace. It touches no device.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "runtime/itinerary.h"
#include "runtime/trace.h"

namespace tandem {

// A leg as it ran, in nanoseconds of its die's clock.
struct TimedLeg {
  const Leg* leg = nullptr;
  uint64_t begin = 0;
  uint64_t end = 0;
  bool starts_pass = false;  // The die was idle before it.
};
using DieLog = std::vector<TimedLeg>;

// Fills in `trace.dies`, reusing its memory. Only differences of one die's readings are used, and the dies
// are aligned at the ends of exchanges. If coarse or fast clocks show more than `trace.ms`, all times shrink
// to fit.
void Analyze(absl::Span<const DieLog* const> logs, int layers, StepTrace& trace);

}  // namespace tandem
