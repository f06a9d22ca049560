#include "kernels/cuda/gemm/blas.h"

#include <cublas_v2.h>

#include "kernels/base/status.h"
#include "kernels/cuda/device/library.h"
#include "kernels/cuda/scratch.h"

namespace tandem::cuda {
namespace {

struct BlasApi {
  BlasApi() {
    Library library(
        absl::StrCat("libcublas.so.", CUBLAS_VER_MAJOR),
        absl::StrCat("install cuBLAS ", CUBLAS_VER_MAJOR, ", or add its folder to LD_LIBRARY_PATH"));
    library.Require("cublasCreate_v2", create);
    library.Require("cublasDestroy_v2", destroy);
    library.Require("cublasSetStream_v2", set_stream);
    library.Require("cublasSetWorkspace_v2", set_workspace);
    library.Require("cublasSgemm_v2", sgemm);
    library.Require("cublasGemmEx", gemm);
    library.Find("cublasSetSmCountTarget", set_sm_count);
    status = library.status();
  }

  absl::Status status;
  decltype(&cublasCreate_v2) create = nullptr;
  decltype(&cublasDestroy_v2) destroy = nullptr;
  decltype(&cublasSetStream_v2) set_stream = nullptr;
  decltype(&cublasSetWorkspace_v2) set_workspace = nullptr;
  decltype(&cublasSgemm_v2) sgemm = nullptr;
  cublasStatus_t (*gemm)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void*,
                         const void*, cudaDataType, int, const void*, cudaDataType, int, const void*, void*,
                         cudaDataType, int, cublasComputeType_t, cublasGemmAlgo_t) = nullptr;  // Overloaded.
  cublasStatus_t (*set_sm_count)(cublasHandle_t, int) = nullptr;  // Newer than CUDA 11.4.
};

const BlasApi& Cublas() {
  static const BlasApi api;
  return api;
}

absl::Status Check(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("cuBLAS could not ", action, " (status ", status,
                   "); check that the GPU has free memory and that cuBLAS supports it"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Blas>> Blas::Create(const Queue& queue, void* workspace) {
  const BlasApi& api = Cublas();
  RETURN_IF_ERROR(api.status);
  std::unique_ptr<Blas> blas(new Blas(queue.sms));
  RETURN_IF_ERROR(Check(api.create(&blas->handle_), "start"));
  RETURN_IF_ERROR(Check(api.set_stream(blas->handle_, queue.stream), "take its stream"));
  RETURN_IF_ERROR(
      Check(api.set_workspace(blas->handle_, workspace, kBlasWorkspaceBytes), "take its work space"));
  return blas;
}

Blas::~Blas() {
  if (handle_ != nullptr) Cublas().destroy(handle_);
}

absl::Status Blas::Multiply(const Product& product) {
  const BlasApi& api = Cublas();
  const float factor = product.halves ? 1 / kHalfWeightFactor : 1;
  const float keep = product.accumulate ? 1 : 0;
  // Told the size of a partition, cuBLAS takes a kernel for floats that is a fifth slower.
  if (api.set_sm_count != nullptr)
    RETURN_IF_ERROR(Check(api.set_sm_count(handle_, product.halves ? sms_ : 0), "take the die's size"));
  if (product.halves) {
    return Check(
        api.gemm(handle_, CUBLAS_OP_T, CUBLAS_OP_N, product.rows, product.tokens, product.cols, &factor,
                 product.weights, CUDA_R_16F, product.cols, product.x, CUDA_R_16F, product.cols, &keep,
                 product.out, CUDA_R_32F, product.out_pitch, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
        "multiply");
  }
  return Check(
      api.sgemm(handle_, CUBLAS_OP_T, CUBLAS_OP_N, product.rows, product.tokens, product.cols, &factor,
                static_cast<const float*>(product.weights), product.cols,
                static_cast<const float*>(product.x), product.cols, &keep, product.out, product.out_pitch),
      "multiply");
}

}  // namespace tandem::cuda
