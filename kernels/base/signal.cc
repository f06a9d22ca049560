#include "kernels/base/signal.h"

#include <algorithm>
#include <thread>

namespace tandem {
namespace {

using SteadyClock = std::chrono::steady_clock;

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Whether other programs want the processors. A yield then gives away a whole time slice, thousands of times
// what a barrier costs, while a thread that sleeps at once is woken ahead of them. So once most of a stretch
// of time has gone in such yields, all waiters stop yielding for a while. An idle machine loses a slice now
// and then too, and there sleeping would be slower.
class Crowding {
 public:
  bool Holds(SteadyClock::time_point now) const { return now < until_.load(); }

  void Note(SteadyClock::time_point yielded, SteadyClock::time_point now) {
    if (now - yielded < kLostSlice) return;
    const std::lock_guard lock(mutex_);
    if (yielded - latest_ > kLongestBreak) began_ = yielded;
    latest_ = std::max(latest_, now);
    if (now - began_ >= kStretch) until_ = now + kHold;
  }

 private:
  static constexpr std::chrono::microseconds kLostSlice{700};
  static constexpr std::chrono::milliseconds kLongestBreak{5};
  static constexpr std::chrono::milliseconds kStretch{20};
  static constexpr std::chrono::milliseconds kHold{500};

  std::atomic<SteadyClock::time_point> until_ = SteadyClock::time_point();
  std::mutex mutex_;
  SteadyClock::time_point began_;   // Of the present stretch of lost slices,
  SteadyClock::time_point latest_;  // and the end of its last.
};

Crowding crowding;

}  // namespace

bool Signal::Poll(absl::FunctionRef<bool()> ready) const {
  constexpr int kSpins = 500;
  constexpr int kCrowdedSpins = 50;
  SteadyClock::time_point now = SteadyClock::now();
  const bool crowded = crowding.Holds(now);
  for (int spin = 0; spin < (crowded ? kCrowdedSpins : kSpins); ++spin) {
    Pause();
    if (ready()) return true;
  }
  if (crowded) return false;
  now = SteadyClock::now();
  for (const SteadyClock::time_point end = now + yield_time_; now < end;) {
    std::this_thread::yield();
    const SteadyClock::time_point yielded = std::exchange(now, SteadyClock::now());
    crowding.Note(yielded, now);
    if (ready()) return true;
  }
  return false;
}

}  // namespace tandem
