#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cuda/launchers.h"

struct cublasContext;

namespace tandem::cuda {

// A die's cuBLAS handle. For floats it uses only Sgemm, which a K80 has.
class Blas {
 public:
  // For the current device. `workspace` has kBlasWorkspaceBytes.
  static absl::StatusOr<std::unique_ptr<Blas>> Create(const Queue& queue, void* workspace);
  ~Blas();

  // out[t][r] (+)= sum over c of weights[r][c] * x[t][c].
  struct Product {
    const void* weights;
    int rows, cols;
    const void* x;
    int tokens;
    float* out;
    int out_pitch;
    bool accumulate;
    bool halves;  // `x` and `weights` are, the latter times kHalfWeightFactor.
  };
  absl::Status Multiply(const Product& product);

 private:
  explicit Blas(int sms) : sms_(sms) {}
  int sms_;
  cublasContext* handle_ = nullptr;
};

}  // namespace tandem::cuda
