#include "kernels/cuda/cuda_backend.h"

#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "kernels/base/option.h"
#include "kernels/base/watchdog.h"
#include "kernels/cuda/device/die.h"
#include "kernels/cuda/device/errors.h"
#include "kernels/cuda/scratch.h"

namespace tandem {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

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
                                               "; run tools/start.sh, which builds for this driver"));
  }
  return absl::UnavailableError(
      absl::StrCat("no GPU can be used: ", cudaGetErrorString(error), "; see nvidia-smi"));
}

// From the list that this build was compiled for, since asking the card would put a context on it.
bool HasCode(int capability) {
  for (const absl::string_view entry : absl::StrSplit(TANDEM_CUDA_ARCHITECTURES, ',')) {
    int compiled = 0;
    if (!absl::SimpleAtoi(entry.substr(0, entry.find_first_not_of("0123456789")), &compiled))
      return true;  // "native"
    const bool machine_code = !absl::EndsWith(entry, "-virtual") && compiled / 10 == capability / 10;
    if (compiled <= capability && (machine_code || !absl::EndsWith(entry, "-real"))) return true;
  }
  return false;
}

absl::StatusOr<GpuInfo> Describe(int ordinal) {
  cudaDeviceProp properties = {};
  RETURN_IF_CUDA_ERROR(cudaGetDeviceProperties(&properties, ordinal));
  GpuInfo gpu;
  gpu.ordinal = ordinal;
  gpu.name = properties.name;
  gpu.capability = properties.major * 10 + properties.minor;
  gpu.total_bytes = properties.totalGlobalMem;
  gpu.board = properties.isMultiGpuBoard != 0 ? properties.multiGpuBoardGroupID : -1 - ordinal;
  gpu.pci_address = absl::StrFormat("%04x:%02x:%02x.0", properties.pciDomainID, properties.pciBusID,
                                    properties.pciDeviceID);
  gpu.has_code = HasCode(gpu.capability);
  return gpu;
}

// On cards that cannot page, the driver silently keeps managed memory on the host unless all are peers.
absl::Status RequirePeers(int device, const std::vector<int>& devices) {
  for (const int other : devices) {
    int offered = 1;
    if (other != device) RETURN_IF_CUDA_ERROR(cudaDeviceCanAccessPeer(&offered, other, device));
    if (offered != 0) continue;
    return absl::FailedPreconditionError(absl::StrCat("cuda:", other, " has no peer access to cuda:", device,
                                                      ", so managed weights would stay in host memory; use ",
                                                      Option("memory device")));
  }
  return absl::OkStatus();
}

// One of `sharers` dies of `sms` multiprocessors on the current device. `name` is left to the caller.
absl::StatusOr<DieInfo> Measure(const GpuInfo& gpu, int sms, size_t sharers, Math math) {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  RETURN_IF_CUDA_ERROR(cudaMemGetInfo(&free_bytes, &total_bytes));
  int all_sms = 0, kilohertz = 0, memory_kilohertz = 0, bus_bits = 0, pages = 0, watchdog = 0;
  for (const auto& [value, attribute] :
       {std::pair{&all_sms, cudaDevAttrMultiProcessorCount}, std::pair{&kilohertz, cudaDevAttrClockRate},
        std::pair{&memory_kilohertz, cudaDevAttrMemoryClockRate},
        std::pair{&bus_bits, cudaDevAttrGlobalMemoryBusWidth},
        std::pair{&pages, cudaDevAttrConcurrentManagedAccess},
        std::pair{&watchdog, cudaDevAttrKernelExecTimeout}}) {
    RETURN_IF_CUDA_ERROR(cudaDeviceGetAttribute(value, attribute, gpu.ordinal));
  }

  DieInfo info;
  // The context exists by now, and counts as overhead.
  info.free_bytes = std::min(total_bytes, free_bytes + cuda::ContextBytes(all_sms)) / sharers;
  info.overhead_bytes = cuda::OverheadBytes(all_sms, sharers);
  info.can_page = pages != 0;
  info.has_watchdog = watchdog != 0;
  // Experts see enough tokens each only in a long chunk, but on an old card that takes many seconds.
  info.prefill_rows = gpu.capability >= 70 ? 2048 : 512;

  // A multiprocessor draws about 60 bytes a clock, and cuBLAS gets about 300 multiply-adds from its tensor
  // cores (1,000 from Hopper on), or 65 without them.
  info.multiprocessors = sms;
  info.gigahertz = kilohertz / 1e6;
  const double gigacycles = sms * info.gigahertz;
  const double memory_gb_per_s = 2 * (memory_kilohertz / 1e6) * bus_bits / 8;
  info.read_gb_per_s = std::min(0.8 * memory_gb_per_s / static_cast<double>(sharers), 60 * gigacycles);
  info.launch_us = 5;
  info.prefill_tflops =
      gigacycles * (gpu.capability >= 70 && math == Math::kFast ? (gpu.capability >= 90 ? 2.0 : 0.6) : 0.13);
  return info;
}

}  // namespace

absl::StatusOr<std::vector<GpuInfo>> ListGpus() {
  const Watchdog watchdog(absl::Minutes(2), "listing the GPUs", Watchdog::kDriverHung);
  ASSIGN_OR_RETURN(const int count, CountGpus());
  std::vector<GpuInfo> gpus(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    ASSIGN_OR_RETURN(gpus[ordinal], Describe(ordinal));
  }
  return gpus;
}

absl::StatusOr<std::vector<std::unique_ptr<Backend>>> CreateCudaBackends(const CudaOptions& options) {
  const absl::StatusOr<int> counted = CountGpus();
  if (!counted.ok())
    return absl::UnavailableError(
        absl::StrCat(counted.status().message(), "; without a GPU, use ", Option("dies cpu:2")));
  const int count = *counted;
  for (const int device : options.devices) {
    if (device < count) continue;
    return absl::UnavailableError(absl::StrCat("there is no cuda:", device, ": this machine has ", count,
                                               " GPU(s). For two dies on one GPU, use ",
                                               Option("dies split:0")));
  }
  std::vector<std::unique_ptr<Backend>> backends;
  for (const int device : options.devices) {
    ASSIGN_OR_RETURN(GpuInfo gpu, Describe(device));
    RETURN_IF_CUDA_ERROR(cudaSetDevice(device));
    if (!gpu.has_code) {
      return absl::UnavailableError(absl::StrCat("this build has no code for cuda:", device, ", a ", gpu.name,
                                                 " (sm_", gpu.capability,
                                                 "); run tools/start.sh to build for it"));
    }
    gpu.capability = std::min(gpu.capability, options.newest_architecture);
    std::vector<cuda::DieStream> streams;
    if (options.partition) {
      ASSIGN_OR_RETURN(streams, cuda::CreatePartitions(device, options.partition_sms));
    } else {
      ASSIGN_OR_RETURN(streams.emplace_back(), cuda::CreateStream(device));
    }
    ASSIGN_OR_RETURN(DieInfo info, Measure(gpu, streams[0].sms, streams.size(), options.math));
    if (options.managed && !info.can_page) RETURN_IF_ERROR(RequirePeers(device, options.devices));
    info.has_watchdog = info.has_watchdog || options.watchdog;
    info.kind = options.partition ? DieKind::kPartition : DieKind::kCuda;
    for (cuda::DieStream& stream : streams) {
      info.name = options.partition
                      ? absl::StrCat(gpu.name, " (partition ", backends.size(), ", ", stream.sms, " SMs)")
                      : absl::StrCat(gpu.name, " (cuda:", device, ")");
      ASSIGN_OR_RETURN(backends.emplace_back(), cuda::Die::Create(device, std::move(stream), info, options));
    }
  }
  return backends;
}

}  // namespace tandem
