// Where the time of one engine call went, from the dies' own clocks. docs/transports.md says how it is
// booked.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "runtime/plan/label.h"

namespace tandem {

enum class Activity : uint8_t { kCompute, kTransfer, kWait };

constexpr std::string_view ToString(Activity activity) {
  if (activity == Activity::kCompute) return "compute";
  return activity == Activity::kTransfer ? "transfer" : "wait";
}

// A stretch of one die's time, on an axis that all dies share and that starts when the first die does.
struct TraceSpan {
  double begin_ms = 0;
  double end_ms = 0;
  Activity activity = Activity::kCompute;
  OpKind kind = OpKind::kIdle;
  int layer = kNoLayer;
};

struct OpCost {
  int count = 0;  // Ops or exchanges. One op can be several kernels.
  double ms = 0;
  size_t weight_bytes = 0;  // As in the file, read for one token. 0 in prefill.

  OpCost& operator+=(const OpCost& other) {
    count += other.count;
    ms += other.ms;
    weight_bytes += other.weight_bytes;
    return *this;
  }
};

struct DieTrace {
  // Their sum is the same on all dies, and at most StepTrace::ms.
  double compute_ms = 0;  // With the gaps between ops.
  double transfer_ms = 0;
  double wait_ms = 0;  // With idle time.

  // The barrier bill: the die's exchanges, and its transfer and waiting inside them.
  int barriers = 0;
  double barrier_ms = 0;

  std::array<OpCost, kOpKinds> by_kind;  // Indexed by OpKind. The times add up to the three parts.
  std::vector<OpCost> by_layer;          // Each layer's ops, gaps and exchanges. The head is in none.
  std::vector<TraceSpan> spans;          // In order. The gaps between them are OpKind::kLaunch.
};

struct StepTrace {
  double ms = 0;               // From handing the dies their work until all are back, on the host's clock.
  bool prefill = false;        // It had a piece of a prompt, or too many rows to be timed op by op.
  int rows = 0;                // The tokens that it took.
  std::vector<DieTrace> dies;  // As in EngineInfo::dies. Empty if nothing was recorded.

  // If experts stay in host memory: the threads that compute them, for whichever die. They have no transfers.
  std::optional<DieTrace> host = {};

  // The dies, and then the host.
  size_t lanes() const { return dies.size() + (host ? 1 : 0); }
  const DieTrace& lane(size_t index) const { return index < dies.size() ? dies[index] : *host; }
};

}  // namespace tandem
