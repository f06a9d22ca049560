// One die, as the runtime sees it: memory, and an ordered queue of ops.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/base/status.h"
#include "kernels/die_info.h"
#include "kernels/footprint.h"
#include "kernels/ops.h"

namespace tandem {

// Owns an allocation. It must not outlive its Backend.
using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Copies `count` rows, numbered through all of a Matrix's experts, to `out` in file layout and without
// gaps. Safe to call from several threads at once.
using RowSource = absl::FunctionRef<void(int64_t first, int64_t count, uint8_t* out)>;

// A choice for each card and kind of op. Both mean something only to the backend.
using LaunchShapes = std::map<std::string, int>;

// Recorded work that can be queued again.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual absl::Status Launch() = 0;
};

// Used by one thread at a time, which calls Bind first. Copy, Run and Graph::Launch may only queue
// their work; it is done, in order, once Finish has returned.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const DieInfo& info() const = 0;
  virtual const Footprint& footprint() const = 0;

  // Makes this die the calling thread's current one.
  virtual absl::Status Bind() = 0;

  // Zeroed and aligned to 256 bytes. Host memory can be read and written by ops too.
  virtual absl::StatusOr<Memory> Allocate(size_t bytes) = 0;
  virtual absl::StatusOr<Memory> AllocateHost(size_t bytes) = 0;

  // Memory for weights, which on a die that can page keeps only its first `resident_bytes` on the die.
  virtual absl::StatusOr<Memory> AllocateWeights(size_t bytes, size_t /*resident_bytes*/) {
    return Allocate(bytes);
  }

  // Before they are loaded, queues the move of that memory's pages to the die.
  virtual absl::Status SettleWeights() { return absl::OkStatus(); }

  // Fills the zeroed Footprint::MatrixBytes at `matrix.data`, a bounded piece at a time.
  virtual absl::Status LoadMatrix(const Matrix& matrix, RowSource source) = 0;

  // Between die and host memory, in any direction.
  virtual absl::Status Copy(void* to, const void* from, size_t bytes) = 0;

  // The next three bring weights that stay in host memory, in the CPU's layout. As they stand they serve a
  // die that has that memory and layout itself.

  // Lets the die read this memory at the bus's rate, for as long as the result lives.
  virtual absl::StatusOr<Memory> Pin(std::byte* /*host*/, size_t /*bytes*/) { return Memory(); }

  // A Copy to the die that runs beside the work that is queued after it, up to a LoadPanels from `to`.
  virtual absl::Status Prefetch(void* to, const void* from, size_t bytes) { return Copy(to, from, bytes); }

  // Queues the filling of `matrix` from `panels` in die memory.
  virtual absl::Status LoadPanels(const Matrix& matrix, const std::byte* panels) {
    return Copy(const_cast<std::byte*>(matrix.data), panels, footprint().MatrixBytes(matrix));
  }

  // Results repeat bit for bit.
  virtual absl::Status Run(const Op& op, const Step& step) = 0;

  // Chooses launch shapes for a one-row step of `ops`, none of which is an exchange. Takes those that
  // are `known`, and adds the rest by running the step many times. Results never depend on the choice.
  virtual absl::Status Tune(absl::Span<const Op> /*ops*/, const Step& /*step*/, LaunchShapes& /*known*/) {
    return absl::OkStatus();
  }

  // Writes the die's clock, as in OpTimes, to die memory once the work before has ended.
  virtual absl::Status Stamp(uint64_t* time) = 0;

  // Records what `enqueue` queues, without running it. Unimplemented on dies that have no graphs.
  virtual absl::StatusOr<std::unique_ptr<Graph>> Capture(absl::FunctionRef<absl::Status()> enqueue) = 0;

  // Waits for all queued work. Calls `keep_waiting` meanwhile, and gives up with its first error.
  virtual absl::Status Finish(absl::FunctionRef<absl::Status()> keep_waiting) = 0;

  // The same, but first lets `enqueue` queue work that may go on afterwards. That must touch no host memory.
  virtual absl::Status FinishBefore(absl::FunctionRef<absl::Status()> enqueue,
                                    absl::FunctionRef<absl::Status()> keep_waiting) {
    RETURN_IF_ERROR(enqueue());
    return Finish(keep_waiting);
  }
};

}  // namespace tandem
