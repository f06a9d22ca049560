#include "comm/cuda/launch_gate.h"

#include <algorithm>
#include <utility>

#include "kernels/base/arithmetic.h"
#include "kernels/base/status.h"
#include "kernels/cuda/device/errors.h"

namespace tandem::cuda {

LaunchGates::LaunchGates(Links links)
    : links_(std::move(links)), arrivals_(links_.dies.size() * links_.dies.size()) {}

absl::Status LaunchGates::Prepare() {
  const auto has_watchdog = [](const Die* die) { return die != nullptr && die->info().has_watchdog; };
  if (std::none_of(links_.dies.begin(), links_.dies.end(), has_watchdog)) return absl::OkStatus();
  for (Die* die : links_.dies) {
    RETURN_IF_ERROR(die->Bind());
    ASSIGN_OR_RETURN(events_.emplace_back(), Die::CreateEvent());
  }
  return absl::OkStatus();
}

absl::Status LaunchGates::InGroup(int die, int barrier, const Step& step, Launch launch) {
  const int first = links_.shape.FirstOfGroup(die);
  return Pass(die, {first, first}, barrier, step, launch);
}

absl::Status LaunchGates::Along(int die, Route route, int barrier, const Step& step, Launch launch) {
  return Pass(die, route, barrier, step, launch);
}

absl::Status LaunchGates::Pass(int die, Route gate, int barrier, const Step& step, Launch launch) {
  if (step.rehearsed) return launch();
  const Ranks& ranks = links_.ranks;
  const int threads = gate.from == gate.to ? ranks.OwnAmong(gate.from, links_.shape.group_size)
                                           : ranks.OwnAmong(gate.from, 1) + ranks.OwnAmong(gate.to, 1);
  std::atomic<uint64_t>& arrivals = arrivals_[gate.from * links_.shape.dies + gate.to];
  const absl::Duration timeout = links_.timeout * TimeoutsFor(step.rows, step.rows_ahead);
  const auto meet = [&] {
    const uint64_t complete = RoundUp(++arrivals, threads);
    changed_.Notify();
    if (!changed_.Await([&] { return aborted_ || arrivals >= complete; }, timeout))
      return TimedOut(barrier, timeout);
    return aborted_ ? AnotherDieFailed() : absl::OkStatus();
  };
  if (orders_streams()) RETURN_IF_CUDA_ERROR(cudaEventRecord(events_[die].get(), links_.dies[die]->stream()));
  RETURN_IF_ERROR(meet());
  if (orders_streams()) RETURN_IF_ERROR(AwaitStreams(die, gate));
  RETURN_IF_ERROR(launch());
  return meet();
}

absl::Status LaunchGates::AwaitStreams(int die, Route gate) {
  for (int other = 0; other < links_.shape.dies; ++other) {
    const bool passes = gate.from == gate.to ? links_.shape.FirstOfGroup(other) == gate.from
                                             : other == gate.from || other == gate.to;
    if (passes && other != die)
      RETURN_IF_CUDA_ERROR(cudaStreamWaitEvent(links_.dies[die]->stream(), events_[other].get(), 0));
  }
  return absl::OkStatus();
}

void LaunchGates::Abort() {
  aborted_ = true;
  changed_.Notify();
}

}  // namespace tandem::cuda
