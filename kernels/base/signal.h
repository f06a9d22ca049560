#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace tandem {

// Lets threads wait for a condition that usually comes true within microseconds. A waiter spins, then
// yields, then sleeps, so it is quick on an idle machine and harmless with more threads than cores.
// The condition must read, and the notifier write, atomics in their default (sequential) order.
class Signal {
 public:
  using Clock = std::chrono::steady_clock;

  // Returns false if `ready()` is still false at the deadline.
  template <typename Ready>
  bool Await(const Ready& ready, Clock::time_point deadline = Clock::time_point::max()) {
    for (int spin = 0; spin < kSpins; ++spin) {
      if (ready()) return true;
      Pause();
    }
    for (const Clock::time_point end = Clock::now() + kYieldTime; Clock::now() < end;) {
      if (ready()) return true;
      std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    bool met = false;
    // A build for an old glibc converts the deadline to the wall clock, where a distant one overflows.
    do {
      met = wake_.wait_until(lock, std::min(deadline, Clock::now() + std::chrono::hours(1)), ready);
    } while (!met && Clock::now() < deadline);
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
  static constexpr int kSpins = 500;
  static constexpr std::chrono::microseconds kYieldTime{300};

  static void Pause() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace tandem
