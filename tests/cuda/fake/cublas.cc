// cuBLAS: handles and operands are checked, and nothing is multiplied.
#include <cublas_v2.h>

#include "tests/cuda/fake/state.h"

namespace tandem::fake {
namespace {

struct Blas : Handle {
  static constexpr char kKind[] = "cuBLAS handle";
  cudaStream_t stream = nullptr;
  Range workspace = {nullptr, 0};
};

Range ColumnMajor(const float* data, int rows, int cols, int pitch) {
  return {data, sizeof(float) * (static_cast<size_t>(pitch) * (cols - 1) + rows)};
}

}  // namespace

extern "C" {

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  Call call(__func__);
  call.ForbidDuringCapture();
  call.UseDevice();
  call.Create<Blas>(handle, Call::CurrentDevice());
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  Call(__func__).Destroy<Blas>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  Call call(__func__);
  Blas* blas = call.Find<Blas>(handle);
  if (blas == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  call.RequireSameDevice(*blas, call.UseStream(stream));
  blas->stream = stream;
  blas->workspace = {nullptr, 0};  // As the real one does.
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t bytes) {
  Call call(__func__);
  Blas* blas = call.Use<Blas>(handle);
  if (blas == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  blas->workspace = {workspace, bytes};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t /*handle*/, cublasOperation_t /*a_op*/, cublasOperation_t /*b_op*/,
                            int /*m*/, int /*n*/, int /*k*/, const void* /*alpha*/, const void* /*a*/,
                            cudaDataType /*a_type*/, int /*a_pitch*/, const void* /*b*/,
                            cudaDataType /*b_type*/, int /*b_pitch*/, const void* /*beta*/, void* /*c*/,
                            cudaDataType /*c_type*/, int /*c_pitch*/, cublasComputeType_t /*compute*/,
                            cublasGemmAlgo_t /*algorithm*/) {
  Call(__func__).Report(Fault::kBeyondKepler, "the die has no tensor cores");
  return CUBLAS_STATUS_ARCH_MISMATCH;
}

cublasStatus_t cublasSgemm_v2(cublasHandle_t handle, cublasOperation_t a_op, cublasOperation_t b_op, int m,
                              int n, int k, const float* /*alpha*/, const float* a, int a_pitch,
                              const float* b, int b_pitch, const float* /*beta*/, float* c, int c_pitch) {
  Call call(__func__);
  const Blas* blas = call.Use<Blas>(handle);
  if (blas == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  const auto [a_rows, a_cols] = a_op == CUBLAS_OP_N ? std::pair(m, k) : std::pair(k, m);
  const auto [b_rows, b_cols] = b_op == CUBLAS_OP_N ? std::pair(k, n) : std::pair(n, k);
  if (m < 0 || n < 0 || k < 0 || a_pitch < std::max(a_rows, 1) || b_pitch < std::max(b_rows, 1) ||
      c_pitch < std::max(m, 1)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  if (m == 0 || n == 0 || k == 0) return CUBLAS_STATUS_SUCCESS;
  Work work = {call.name(),
               {ColumnMajor(a, a_rows, a_cols, a_pitch), ColumnMajor(b, b_rows, b_cols, b_pitch),
                ColumnMajor(c, m, n, c_pitch), blas->workspace}};
  work.is_kernel = true;
  call.Queue(call.UseStream(blas->stream), std::move(work));
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
}  // namespace tandem::fake
