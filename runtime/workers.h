#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/backend.h"
#include "kernels/base/signal.h"

namespace tandem {

// One host thread per die, because a launch may block until another die has launched too. Die 0 runs on
// the caller's thread.
class Workers {
 public:
  explicit Workers(std::vector<Backend*> dies);
  ~Workers();

  // Call it once, first. If it fails, jobs reach only the dies that have a thread.
  absl::Status Start();

  // Runs `job` for every die at once, with that die bound, and returns when all have. The result is the
  // first error, with its die's name. `release` is called right after it, to end the others' waits.
  absl::Status RunOnAll(absl::FunctionRef<absl::Status(int die)> job, absl::FunctionRef<void()> release);

  // For jobs in which no die waits for another.
  absl::Status RunOnAll(absl::FunctionRef<absl::Status(int die)> job) {
    return RunOnAll(job, [] {});
  }

 private:
  void Serve(int die);

  const std::vector<Backend*> dies_;
  const absl::FunctionRef<void(int)>* task_ = nullptr;  // Null tells the threads to end.
  std::atomic<uint64_t> round_ = 0;
  std::atomic<int> running_ = 0;
  Signal changed_;
  std::vector<std::thread> threads_;
};

}  // namespace tandem
