#pragma once

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/base/signal.h"

namespace tandem::cpu {

// Shares loops between the calling thread and its helpers. A loop waits for its items, not for the
// helpers, so one that the system has descheduled between items delays nobody.
class ThreadPool {
 public:
  // Helpers go to sleep once no loop has come for `wakeful`.
  explicit ThreadPool(std::chrono::microseconds wakeful = Signal::kUsualYieldTime) : started_(wakeful) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  // Adds helpers until there are `threads` in all.
  absl::Status Start(int threads);
  int threads() const { return static_cast<int>(helpers_.size()) + 1; }

  // Calls `body` once for each of 0 to count - 1, and returns when all are done. Does not nest.
  void For(int count, absl::FunctionRef<void(int)> body);

 private:
  void RunItems();

  std::vector<std::thread> helpers_;
  std::atomic<bool> stopping_ = false;
  // Helpers read these two only while they hold an item, which keeps the loop from ending.
  const absl::FunctionRef<void(int)>* body_ = nullptr;
  int count_ = 0;
  std::atomic<int> unclaimed_ = 0;
  std::atomic<int> unfinished_ = 0;
  Signal started_;
  Signal finished_;
};

}  // namespace tandem::cpu
