#include "kernels/cuda/cuda_backend.h"

#include <utility>

#include "kernels/cuda/die.h"
#include "kernels/cuda/errors.h"

namespace tandem {
namespace {

// What the driver, cuBLAS and NCCL take after the plan has been made.
constexpr size_t kReservedBytes = size_t{384} << 20;

absl::StatusOr<int> CountGpus() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess && count > 0) return count;
  cudaGetLastError();
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return absl::UnavailableError("no NVIDIA driver is installed");
  if (error == cudaErrorInsufficientDriver) {
    return absl::UnavailableError(absl::StrCat("the NVIDIA driver is for CUDA ", driver / 1000,
                                               ", and this build needs ", CUDART_VERSION / 1000,
                                               "; update it, or for a K80 use tools/start.sh --k80"));
  }
  return absl::UnavailableError(
      absl::StrCat("no GPU can be used: ", cudaGetErrorString(error), "; see nvidia-smi"));
}

absl::StatusOr<GpuInfo> Describe(int ordinal) {
  cudaDeviceProp properties = {};
  RETURN_IF_CUDA_ERROR(cudaGetDeviceProperties(&properties, ordinal));
  GpuInfo gpu = {ordinal, properties.name, properties.major * 10 + properties.minor,
                 properties.totalGlobalMem,
                 properties.isMultiGpuBoard != 0 ? properties.multiGpuBoardGroupID : -1 - ordinal};
  int architecture = 0;
  gpu.has_code =
      cudaSetDevice(ordinal) == cudaSuccess && cuda::CompiledArchitecture(&architecture) == cudaSuccess;
  cudaGetLastError();
  return gpu;
}

}  // namespace

absl::StatusOr<std::vector<GpuInfo>> ListGpus() {
  ASSIGN_OR_RETURN(const int count, CountGpus());
  std::vector<GpuInfo> gpus(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    ASSIGN_OR_RETURN(gpus[ordinal], Describe(ordinal));
  }
  return gpus;
}

absl::StatusOr<std::vector<std::unique_ptr<Backend>>> CreateCudaBackends(const CudaOptions& options) {
  ASSIGN_OR_RETURN(const int count, CountGpus());
  for (const int device : options.devices) {
    if (device < count) continue;
    return absl::UnavailableError(absl::StrCat("there is no cuda:", device, ": this machine has ", count,
                                               " GPU(s). For two dies on one GPU, use --dies split:0"));
  }
  std::vector<std::unique_ptr<Backend>> backends;
  for (const int device : options.devices) {
    ASSIGN_OR_RETURN(const GpuInfo gpu, Describe(device));
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    RETURN_IF_CUDA_ERROR(cudaSetDevice(device));
    RETURN_IF_CUDA_ERROR(cudaMemGetInfo(&free_bytes, &total_bytes));
    if (!gpu.has_code) {
      return absl::UnavailableError(absl::StrCat("this build has no code for cuda:", device, ", a ", gpu.name,
                                                 " (sm_", gpu.capability,
                                                 "); run tools/start.sh to build for it"));
    }
    std::vector<cuda::DieStream> streams;
    if (options.partition) {
      ASSIGN_OR_RETURN(streams, cuda::CreatePartitions(device, options.partition_sms));
    } else {
      ASSIGN_OR_RETURN(streams.emplace_back(), cuda::CreateStream(device));
    }
    for (cuda::DieStream& stream : streams) {
      DieInfo info;
      info.kind = options.partition ? DieKind::kPartition : DieKind::kCuda;
      info.name = options.partition
                      ? absl::StrCat(gpu.name, " (partition ", backends.size(), ", ", stream.sms, " SMs)")
                      : absl::StrCat(gpu.name, " (cuda:", device, ")");
      info.free_bytes = std::max(free_bytes / streams.size(), kReservedBytes) - kReservedBytes;
      // Experts see enough tokens each only in a long chunk, but on an old card that takes many seconds.
      info.prefill_rows = gpu.capability >= 70 ? 2048 : 512;
      ASSIGN_OR_RETURN(backends.emplace_back(),
                       cuda::Die::Create(device, std::move(stream), std::move(info), options.math));
    }
  }
  return backends;
}

}  // namespace tandem
