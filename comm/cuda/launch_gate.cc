#include "comm/cuda/launch_gate.h"

#include "comm/cuda/links.h"
#include "kernels/base/arithmetic.h"
#include "kernels/base/status.h"

namespace tandem::cuda {

absl::Status LaunchGates::InGroup(int die, int barrier, const Step& step, Launch launch) {
  return Pass({shape_.FirstOfGroup(die), shape_.FirstOfGroup(die)}, shape_.group_size, barrier, step, launch);
}

absl::Status LaunchGates::Along(Route route, int barrier, const Step& step, Launch launch) {
  return Pass(route, 2, barrier, step, launch);
}

absl::Status LaunchGates::Pass(Route gate, int threads, int barrier, const Step& step, Launch launch) {
  if (step.phase == Phase::kDecode) return launch();
  std::atomic<uint64_t>& arrivals = arrivals_[gate.from * shape_.dies + gate.to];
  const absl::Duration timeout = timeout_ * TimeoutsFor(step.rows);
  const auto meet = [&] {
    const uint64_t complete = RoundUp(++arrivals, threads);
    changed_.Notify();
    if (!changed_.Await([&] { return aborted_ || arrivals >= complete; },
                        Signal::Clock::now() + absl::ToChronoNanoseconds(timeout))) {
      return TimedOut(barrier, timeout);
    }
    return aborted_ ? AnotherDieFailed() : absl::OkStatus();
  };
  RETURN_IF_ERROR(meet());
  RETURN_IF_ERROR(launch());
  return meet();
}

void LaunchGates::Abort() {
  aborted_ = true;
  changed_.Notify();
}

}  // namespace tandem::cuda
