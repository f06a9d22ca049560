#include "runtime/workers.h"

#include <chrono>

namespace tandem {

Workers::Workers(int dies) {
  for (int die = 1; die < dies; ++die) threads_.emplace_back([this, die] { Serve(die); });
}

Workers::~Workers() {
  job_ = nullptr;
  ++round_;
  Notify();
  for (std::thread& thread : threads_) thread.join();
}

void Workers::RunOnAll(absl::FunctionRef<void(int die)> job) {
  job_ = &job;
  running_ = static_cast<int>(threads_.size());
  ++round_;
  Notify();
  job(0);
  WaitUntil([this] { return running_ == 0; });
}

void Workers::Serve(int die) {
  for (uint64_t served = 0;; ++served) {
    WaitUntil([&] { return round_ != served; });
    if (job_ == nullptr) return;
    (*job_)(die);
    if (--running_ == 0) Notify();
  }
}

void Workers::WaitUntil(absl::FunctionRef<bool()> ready) {
  // Longer than the host takes between two tokens; waking a sleeper costs tens of microseconds.
  const auto sleep_at = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
  while (!ready()) {
    if (std::chrono::steady_clock::now() > sleep_at) {
      std::unique_lock<std::mutex> lock(mutex_);
      changed_.wait(lock, ready);
      return;
    }
    std::this_thread::yield();
  }
}

void Workers::Notify() {
  // Taking the lock orders this after a sleeper's last look at its condition.
  const std::lock_guard<std::mutex> lock(mutex_);
  changed_.notify_all();
}

}  // namespace tandem
