// Turns the timeout of one die into an error that names the die at fault.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/execute/executor.h"
#include "runtime/execute/stall.h"
#include "runtime/execute/workers.h"

namespace tandem {

// For one job of all dies of this process; where those of other ranks are stays unknown. It refers to its
// arguments.
class StallWatch {
 public:
  StallWatch(const std::vector<std::unique_ptr<Executor>>& dies, const EngineInfo& info, const Hooks& hooks)
      : executors_(dies), info_(info), hooks_(hooks) {}

  // On the die's thread, with the result of its part, which is returned.
  absl::Status Note(Executor& die, absl::Status status);

  // Once all dies are back: a better error than `failure`, or else that.
  absl::Status Explain(absl::Status failure, Workers& workers);

 private:
  absl::Status Describe() const;  // OK if nothing is known.

  const std::vector<std::unique_ptr<Executor>>& executors_;
  const EngineInfo& info_;
  const Hooks& hooks_;

  std::atomic<bool> failed_ = false;
  Executor* waiter_ = nullptr;  // The first die to fail, if it timed out.
  std::vector<DiePosition> positions_;
  absl::Status stall_;
  std::string last_words_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace tandem
