// How long one die may take, and the watchdogs for the waits that no deadline can end.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "kernels/base/watchdog.h"
#include "kernels/die_info.h"

namespace tandem {

class TimeLimits {
 public:
  // `die` must outlive it.
  TimeLimits(const DieInfo& die, int layers, absl::Duration timeout, absl::Duration driver_patience);

  // A transport that times out by itself knows where it waits, so it gets to go first.
  void set_transport_times_out(bool times_out) { times_out_ = times_out; }
  bool transport_times_out() const { return times_out_; }

  // As Step::rows_ahead. It holds until it is set again.
  void set_rows_ahead(int rows) { rows_ahead_ = rows; }
  int rows_ahead() const { return rows_ahead_; }

  // How long the die may wait for another, and how long the host waits for it, in a step of `rows`.
  absl::Duration Patience(int rows) const;
  absl::Duration Limit(int rows) const;

  // A call into the driver can block beyond any deadline, as when its queue fills up behind a stuck kernel.
  // So can a CPU die that touches a page on a disk that has gone.
  Watchdog Guard(int rows = 1) const { return {GuardTime(rows), die_.name, Fault()}; }

  // The same from a step's launch to its end. A CPU die does each op as it is queued, and its step may take
  // any time, so long as the ops keep ending.
  void BeginStep(int rows) { step_.emplace(GuardTime(rows), die_.name, Fault()); }
  void BeginOp(int layer);
  void EndStep() { step_.reset(); }

 private:
  absl::Duration GuardTime(int rows) const { return driver_patience_ + 2 * Limit(rows); }
  std::string_view Fault() const;

  const DieInfo& die_;
  const absl::Duration timeout_;
  const absl::Duration driver_patience_;
  const std::vector<std::string> cpu_stalls_;  // Empty for a GPU die.
  bool times_out_ = true;
  int rows_ahead_ = 0;
  std::optional<Watchdog> step_;
};

}  // namespace tandem
