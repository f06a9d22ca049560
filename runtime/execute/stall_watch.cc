#include "runtime/execute/stall_watch.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/option.h"

namespace tandem {
namespace {

// Where the die is after a failed step: at the barrier at which `failure` says that it gave up, or else, if
// `ask`, where its marks say.
DiePosition Locate(Executor& die, const std::string& name, const absl::Status& failure, bool ask) {
  DiePosition where = {name};
  where.steps = die.steps();
  if (!die.in_step()) return where;
  where.intervals = die.recorder().layout().intervals;
  if (const std::optional<int> barrier = TimedOutBarrier(failure)) {
    for (size_t interval = 0; interval < where.intervals.size(); ++interval) {
      if (where.intervals[interval].barrier == *barrier) where.interval = interval;
    }
  } else if (ask) {
    const Watchdog watchdog = die.limits().Guard();
    if (const absl::StatusOr<size_t> interval = die.recorder().Locate(); interval.ok())
      where.interval = *interval;
  }
  return where;
}

}  // namespace

absl::Status StallWatch::Note(Executor& die, absl::Status status) {
  if (status.ok() || failed_.exchange(true) || !absl::IsDeadlineExceeded(status)) return status;
  waiter_ = &die;
  for (const DieUsage& other : info_.dies) positions_.push_back({other.die.name});
  positions_[die.index()] = Locate(die, info_.dies[die.index()].die.name, status, /*ask=*/false);
  for (DiePosition& other : positions_) other.steps = die.steps();
  stall_ = Describe();
  // The stalled die's thread may never come back.
  last_words_ = std::string{stall_.ok() ? status.message() : stall_.message()};
  watchdog_.emplace(hooks_.driver_patience + die.Patience(), "a die does not stop", last_words_);
  return status;
}

absl::Status StallWatch::Explain(absl::Status failure, Workers& workers) {
  if (waiter_ != nullptr && (stall_.ok() || !waiter_->limits().transport_times_out())) {
    const auto locate = [&](int die) {
      DiePosition& known = positions_[executors_[die]->index()];
      DiePosition where = Locate(*executors_[die], known.name, absl::OkStatus(), /*ask=*/true);
      if (where.interval || !known.interval) known = std::move(where);
      return absl::OkStatus();
    };
    workers.RunOnAll(locate).IgnoreError();
    stall_ = Describe();
  }
  return stall_.ok() ? std::move(failure) : stall_;
}

absl::Status StallWatch::Describe() const {
  const std::string fault = DescribeStall(positions_, GroupSize(info_.config));
  if (fault.empty()) return absl::OkStatus();
  return absl::DeadlineExceededError(
      absl::StrCat(fault, " within ", absl::FormatDuration(waiter_->Patience()),
                   ". If it is only slow, raise ", Option("timeout"), "; otherwise ",
                   info_.config.dies.kind == DieKind::kCpu ? "use fewer threads, or close other programs"
                                                           : "look for errors in dmesg and nvidia-smi"));
}

}  // namespace tandem
