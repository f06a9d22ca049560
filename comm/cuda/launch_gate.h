#pragma once

#include <condition_variable>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "kernels/ops.h"

namespace tandem::cuda {

// Keeps the dies' host threads in step around the launch of an exchange in prefill.
//
// cuBLAS loads its kernels when it first needs them, and loading can wait for every running kernel. If
// one of those is waiting for an exchange that the loading thread has yet to launch, neither ends. The
// threads run far ahead of the dies in prefill, so this costs nothing; decode loads nothing.
class LaunchGate {
 public:
  LaunchGate(int dies, absl::Duration timeout) : dies_(dies), timeout_(timeout) {}

  absl::Status Pass(const Step& step, absl::FunctionRef<absl::Status()> launch);

  // Fails every Pass, now and later.
  void Abort();

 private:
  absl::Status Meet();

  const int dies_;
  const absl::Duration timeout_;
  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t arrivals_ = 0;
  bool aborted_ = false;
};

}  // namespace tandem::cuda
