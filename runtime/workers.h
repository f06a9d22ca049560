#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace tandem {

// One host thread per die, because a launch may block until the other die has launched too. Die 0 runs
// on the caller's thread. Between tokens the others spin briefly before they sleep.
class Workers {
 public:
  explicit Workers(int dies);
  ~Workers();

  // Runs `job` for every die at once, and returns when all have.
  void RunOnAll(absl::FunctionRef<void(int die)> job);

 private:
  void Serve(int die);
  void WaitUntil(absl::FunctionRef<bool()> ready);
  void Notify();

  const absl::FunctionRef<void(int)>* job_ = nullptr;  // Null tells the threads to end.
  std::atomic<uint64_t> round_ = 0;
  std::atomic<int> running_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::thread> threads_;
};

}  // namespace tandem
