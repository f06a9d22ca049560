#include "comm/cuda/launch_gate.h"

#include "absl/strings/str_cat.h"
#include "kernels/base/arithmetic.h"
#include "kernels/base/status.h"

namespace tandem::cuda {

absl::Status LaunchGate::Pass(const Step& step, absl::FunctionRef<absl::Status()> launch) {
  if (step.phase == Phase::kDecode) return launch();
  RETURN_IF_ERROR(Meet());
  RETURN_IF_ERROR(launch());
  return Meet();
}

absl::Status LaunchGate::Meet() {
  std::unique_lock<std::mutex> lock(mutex_);
  const uint64_t complete = RoundUp(++arrivals_, dies_);
  changed_.notify_all();
  if (!changed_.wait_for(lock, absl::ToChronoNanoseconds(timeout_),
                         [&] { return aborted_ || arrivals_ >= complete; })) {
    return absl::DeadlineExceededError(
        absl::StrCat("another die's host thread did not reach an exchange within ",
                     absl::FormatDuration(timeout_), "; if it is only slow, raise --timeout"));
  }
  return aborted_ ? absl::AbortedError("another die failed") : absl::OkStatus();
}

void LaunchGate::Abort() {
  const std::lock_guard<std::mutex> lock(mutex_);
  aborted_ = true;
  changed_.notify_all();
}

}  // namespace tandem::cuda
