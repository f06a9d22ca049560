#pragma once

#include <atomic>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "comm/link.h"
#include "kernels/base/signal.h"
#include "kernels/ops.h"

namespace tandem::cuda {

// Keeps host threads in step around the launch of a prefill exchange whose kernels wait for each other.
//
// cuBLAS loads its kernels when it first needs them, and loading can wait for every running kernel. If
// one of those is waiting for an exchange that the loading thread has yet to launch, neither ends. The
// threads run far ahead of the dies in prefill, so this costs nothing; decode loads nothing.
class LaunchGates {
 public:
  using Launch = absl::FunctionRef<absl::Status()>;

  LaunchGates(const LinkShape& shape, absl::Duration timeout)
      : shape_(shape), timeout_(timeout), arrivals_(static_cast<size_t>(shape.dies) * shape.dies) {}

  absl::Status InGroup(int die, int barrier, const Step& step, Launch launch);
  absl::Status Along(Route route, int barrier, const Step& step, Launch launch);

  // Fails every passage, now and later.
  void Abort();

 private:
  absl::Status Pass(Route gate, int threads, int barrier, const Step& step, Launch launch);

  const LinkShape shape_;
  const absl::Duration timeout_;
  std::vector<std::atomic<uint64_t>> arrivals_;  // [from][to]; a group's is at its first die, twice.
  std::atomic<bool> aborted_ = false;
  Signal changed_;
};

}  // namespace tandem::cuda
