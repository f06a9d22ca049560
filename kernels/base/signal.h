#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "kernels/base/deadline.h"

namespace tandem {

// Lets threads wait for a condition that usually comes true within microseconds. A waiter spins, then
// yields, then sleeps. The condition must read, and the notifier write, atomics in their default
// (sequential) order.
class Signal {
 public:
  static constexpr std::chrono::microseconds kUsualYieldTime{300};

  Signal() = default;
  explicit Signal(std::chrono::microseconds yield_time) : yield_time_(yield_time) {}

  // Returns false if `ready()` is still false when the process has run for `limit`.
  template <typename Ready>
  bool Await(const Ready& ready, absl::Duration limit = absl::InfiniteDuration()) {
    if (ready() || Poll(ready)) return true;
    const auto nap =
        absl::ToChronoNanoseconds(limit == absl::InfiniteDuration() ? absl::Hours(1) : RunningTime::kNap);
    Deadline deadline(limit);
    std::unique_lock lock(mutex_);
    ++sleepers_;
    bool met = false;
    do {
      met = wake_.wait_for(lock, nap, ready);
    } while (!met && !deadline.Passed());
    --sleepers_;
    return met;
  }

  // Call after changing what a waiter may be waiting for. One load if nobody sleeps.
  void Notify() {
    if (sleepers_ == 0) return;
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }

 private:
  // Waits without sleeping, for as long as that pays.
  bool Poll(absl::FunctionRef<bool()> ready) const;

  const std::chrono::microseconds yield_time_ = kUsualYieldTime;
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace tandem
