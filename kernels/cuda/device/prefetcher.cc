#include "kernels/cuda/device/prefetcher.h"

#include <utility>

#include "kernels/cuda/device/errors.h"

namespace tandem::cuda {

absl::StatusOr<std::unique_ptr<Prefetcher>> Prefetcher::Create() {
  auto prefetcher = std::make_unique<Prefetcher>();
  cudaStream_t stream = nullptr;
  RETURN_IF_CUDA_ERROR(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  prefetcher->stream_ = {stream, cudaStreamDestroy};
  ASSIGN_OR_RETURN(prefetcher->may_start_, Die::CreateEvent());
  return prefetcher;
}

absl::Status Prefetcher::Start(cudaStream_t main, void* to, const void* from, size_t bytes) {
  if (copied_.count(to) == 0) {
    ASSIGN_OR_RETURN(Event copied, Die::CreateEvent());
    copied_.emplace(to, std::move(copied));
  }
  RETURN_IF_CUDA_ERROR(cudaEventRecord(may_start_.get(), main));
  RETURN_IF_CUDA_ERROR(cudaStreamWaitEvent(stream_.get(), may_start_.get(), 0));
  RETURN_IF_CUDA_ERROR(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream_.get()));
  return ToStatus(cudaEventRecord(copied_.at(to).get(), stream_.get()), "cudaEventRecord");
}

absl::Status Prefetcher::Join(cudaStream_t main, const void* to) const {
  const auto copied = copied_.find(to);
  if (copied == copied_.end()) return absl::OkStatus();
  return ToStatus(cudaStreamWaitEvent(main, copied->second.get(), 0), "cudaStreamWaitEvent");
}

}  // namespace tandem::cuda
