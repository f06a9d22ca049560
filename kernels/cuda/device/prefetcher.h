#pragma once

#include <map>
#include <memory>

#include "kernels/cuda/device/die.h"

namespace tandem::cuda {

// Copies to a die on a stream of their own, so that neither its kernels nor its exchanges queue behind them.
class Prefetcher {
 public:
  // The die is current.
  static absl::StatusOr<std::unique_ptr<Prefetcher>> Create();

  // The copy starts once the work on `main` so far has ended.
  absl::Status Start(cudaStream_t main, void* to, const void* from, size_t bytes);

  // Later work on `main` waits for the last copy to `to`, if there was one.
  absl::Status Join(cudaStream_t main, const void* to) const;

 private:
  Stream stream_;
  Event may_start_;
  std::map<const void*, Event> copied_;
};

}  // namespace tandem::cuda
