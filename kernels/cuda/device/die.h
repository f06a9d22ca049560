// One GPU, or one partition of a GPU, as a Backend. Transports see this side of it.
#pragma once

#include <memory>
#include <optional>

#include "kernels/backend.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/device/foreign_kernels.h"
#include "kernels/cuda/device/managed.h"
#include "kernels/cuda/device/streams.h"
#include "kernels/cuda/device/tuner.h"
#include "kernels/cuda/gemm/blas.h"

namespace tandem::cuda {

class Prefetcher;
class Uploader;

using Event = std::unique_ptr<CUevent_st, std::function<void(cudaEvent_t)>>;

class Die final : public Backend {
 public:
  // `device` is current.
  static absl::StatusOr<std::unique_ptr<Die>> Create(int device, DieStream stream, DieInfo info,
                                                     const CudaOptions& options);
  ~Die() override;

  const DieInfo& info() const override { return info_; }
  const Footprint& footprint() const override { return CudaFootprint(); }
  absl::Status Bind() override;
  absl::StatusOr<Memory> Allocate(size_t bytes) override;
  absl::StatusOr<Memory> AllocateHost(size_t bytes) override;
  absl::StatusOr<Memory> AllocateWeights(size_t bytes, size_t resident_bytes) override;
  absl::Status SettleWeights() override;
  absl::Status LoadMatrix(const Matrix& matrix, RowSource source) override;
  absl::Status Copy(void* to, const void* from, size_t bytes) override;
  absl::StatusOr<Memory> Pin(std::byte* host, size_t bytes) override;
  absl::Status Prefetch(void* to, const void* from, size_t bytes) override;
  absl::Status LoadPanels(const Matrix& matrix, const std::byte* panels) override;
  absl::Status Run(const Op& op, const Step& step) override;
  absl::Status Tune(absl::Span<const Op> ops, const Step& step, LaunchShapes& known) override;
  absl::Status Stamp(uint64_t* time) override;
  absl::StatusOr<std::unique_ptr<Graph>> Capture(absl::FunctionRef<absl::Status()> enqueue) override;
  absl::Status Finish(absl::FunctionRef<absl::Status()> keep_waiting) override;
  absl::Status FinishBefore(absl::FunctionRef<absl::Status()> enqueue,
                            absl::FunctionRef<absl::Status()> keep_waiting) override;

  int device() const { return device_; }

  // For launching kernels; TakeLaunchError follows.
  Queue& queue() { return queue_; }
  Queue& side_queue() { return side_queue_; }
  absl::Status TakeLaunchError();

  // For queueing anything that is not one of our kernels.
  cudaStream_t stream();

  // What was queued there last is a library's kernel, which the next of ours may overlap.
  absl::Status FollowForeignKernel();

  // An event without timing, of this die, which must be current.
  static absl::StatusOr<Event> CreateEvent();

  // Where ops with a barrier exchange their results.
  void set_mailbox(const Mailbox& mailbox) { mailbox_ = mailbox; }

 private:
  Die(int device, DieStream stream, DieInfo info);

  template <typename Experts, typename... More>
  absl::Status Multiply(const Experts& op, const Step& step, const More&... more);
  absl::Status Enqueue(const ProjectOp& op, const Step& step);
  absl::Status Enqueue(const ExpertsUpOp& op, const Step& step);
  absl::Status Enqueue(const ExpertsDownOp& op, const Step& step);
  absl::Status Enqueue(const AttentionOp& op, const Step& step);
  absl::Status Enqueue(const DeltaOp& op, const Step& step);
  absl::Status Enqueue(const NormOp& op, const Step& step);
  absl::Status Enqueue(const ClearOp& op, const Step& step);
  absl::Status Enqueue(const CandidatesOp& op, const Step& step);
  template <typename Exchange>
  static absl::Status Enqueue(const Exchange& /*op*/, const Step& /*step*/) {
    return absl::InternalError("an exchange is a transport's to run");
  }
  Memory Own(void* address) const;

  int device_;
  DieStream stream_;
  DieInfo info_;
  Queue queue_;
  Queue side_queue_;
  ForeignKernels foreign_;               // Of the graph being captured.
  std::optional<ManagedBlock> managed_;  // Set if weights go in unified memory.
  Mailbox mailbox_;
  std::optional<Tuner> tuner_;
  Event awaited_;  // By FinishBefore.
  Memory hints_;
  Memory blas_workspace_;
  std::unique_ptr<Blas> blas_;
  std::unique_ptr<Uploader> uploader_;
  std::unique_ptr<Prefetcher> prefetcher_;  // From the first Prefetch on.
};

}  // namespace tandem::cuda
