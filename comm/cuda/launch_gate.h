#pragma once

#include <atomic>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "comm/cuda/links.h"
#include "kernels/base/signal.h"
#include "kernels/ops.h"

namespace tandem::cuda {

// Keeps host threads in step around the launch of an exchange whose kernels wait for each other, in a step
// that is not rehearsed.
//
// cuBLAS loads its kernels when it first needs them, and loading can wait for every running kernel. If
// one of those is waiting for an exchange that the loading thread has yet to launch, neither ends. The
// threads run far ahead of the dies in prefill, so this costs nothing; short steps load nothing.
//
// A stage may wait seconds for a chunk of the one before, and a display's watchdog would end a kernel that
// spins so long. So if any die has one, the dies' streams meet as well, by events, and the kernels start
// together.
//
// Only the threads of one rank meet, and no die of several ranks may have such a watchdog.
class LaunchGates {
 public:
  using Launch = absl::FunctionRef<absl::Status()>;

  explicit LaunchGates(Links links);

  // Call it once, first.
  absl::Status Prepare();
  bool orders_streams() const { return !events_.empty(); }

  // `die` is the caller's.
  absl::Status InGroup(int die, int barrier, const Step& step, Launch launch);
  absl::Status Along(int die, Route route, int barrier, const Step& step, Launch launch);

  // Fails every passage, now and later.
  void Abort();

 private:
  absl::Status Pass(int die, Route gate, int barrier, const Step& step, Launch launch);
  absl::Status AwaitStreams(int die, Route gate);

  const Links links_;
  std::vector<std::atomic<uint64_t>> arrivals_;  // [from][to]; a group's is at its first die, twice.
  std::vector<Event> events_;                    // One for each die, or none.
  std::atomic<bool> aborted_ = false;
  Signal changed_;
};

}  // namespace tandem::cuda
