// One die's experts in host memory: their weights, the threads that compute them, and their way to the die.
#pragma once

#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "runtime/plan/program.h"
#include "runtime/trace/timeline.h"

namespace tandem {

// Used by the die's thread, which is one of those that compute.
class HostExperts {
 public:
  // `die` must outlive it.
  static absl::StatusOr<std::unique_ptr<HostExperts>> Create(Backend& die, size_t weight_bytes);

  std::byte* weights() const { return weights_.get(); }

  // Once the weights are loaded. `program` must outlive it.
  absl::Status Prepare(const Program& program, Math math);

  // Copies a layer's inputs. `finish` waits for the die.
  absl::Status Send(const SendOp& op, int rows, absl::FunctionRef<absl::Status()> finish);

  // Computes the layer, and queues the copy of its result.
  absl::StatusOr<HostTimes> Receive(const ReceiveOp& op, int rows);

  // For a step that fetches the weights: starts the first layer's on their way,
  absl::Status BeginFetching();
  // and has the die take over each layer's, as the next one's set out.
  absl::Status Fetch(int layer);

 private:
  explicit HostExperts(Backend& die) : die_(die) {}

  absl::Status Prefetch(size_t layer, size_t matrix);

  Backend& die_;
  const HostProgram* program_ = nullptr;
  std::unique_ptr<Backend> threads_;
  Memory weights_;
  Memory pin_;
  uint64_t sent_ns_ = 0;
};

}  // namespace tandem
