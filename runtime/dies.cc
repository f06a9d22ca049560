#include "runtime/dies.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "comm/cuda/transports.h"
#include "comm/thread_transport.h"
#include "kernels/base/status.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/cuda_backend.h"
#include "runtime/plan/gpu_choice.h"

namespace tandem {
namespace {

using Backends = std::vector<std::unique_ptr<Backend>>;
using Transports = std::vector<std::unique_ptr<Transport>>;

template <typename T>
void Choose(const char* flag, T& setting, T value, const std::string& reason) {
  setting = value;
  spdlog::info("auto: --{} {} ({})", flag, ToString(value), reason);
}

absl::Status ChooseDies(RunConfig& config, size_t weight_bytes) {
  const bool one = config.scheme == Scheme::kSingle;
  const absl::StatusOr<std::vector<GpuInfo>> gpus = ListGpus();
  DieSelection dies;
  if (!gpus.ok()) {
    dies.kind = DieKind::kCpu;
    dies.cpu_dies = one || (config.threads == 1 && config.scheme == Scheme::kAuto) ? 1 : 2;
    Choose("dies", config.dies, dies, std::string(gpus.status().message()));
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const GpuChoice choice, ChooseGpus(*gpus, weight_bytes, one));
  dies.kind = DieKind::kCuda;
  dies.devices = choice.devices;
  Choose("dies", config.dies, dies, choice.reason);
  return absl::OkStatus();
}

absl::StatusOr<Backends> OpenCpuDies(RunConfig& config) {
  const int dies = config.dies.cpu_dies;
  const int used = config.scheme == Scheme::kSingle ? 1 : dies;
  if (config.threads == 0) config.threads = std::max(UsableProcessors(), used);
  Backends backends;
  for (int index = 0; index < used; ++index) {
    const int threads = config.threads / dies + (index < config.threads % dies ? 1 : 0);
    ASSIGN_OR_RETURN(backends.emplace_back(), CreateCpuBackend({index, used, threads, config.math}));
  }
  return backends;
}

absl::StatusOr<Backends> OpenGpuDies(RunConfig& config) {
  CudaOptions options = {config.dies.devices, config.dies.kind == DieKind::kPartition,
                         config.dies.partition_sms, config.math};
  const bool single = config.scheme == Scheme::kSingle;
  if (single) options.devices.resize(1);
  ASSIGN_OR_RETURN(Backends backends, CreateCudaBackends(options));
  if (single) backends.resize(1);
  if (config.threads == 0) config.threads = UsableProcessors();
  if (options.partition) spdlog::info("the dies are partitions of one GPU: they say nothing about a link");
  return backends;
}

}  // namespace

absl::StatusOr<Backends> OpenDies(RunConfig& config, size_t weight_bytes) {
  if (!config.dies.kind) RETURN_IF_ERROR(ChooseDies(config, weight_bytes));
  RETURN_IF_ERROR(Validate(config));

  const bool cpu = config.dies.kind == DieKind::kCpu;
  if (config.scheme == Scheme::kAuto) {
    if (DieCount(config.dies) == 1) {
      Choose("scheme", config.scheme, Scheme::kSingle, "there is one die");
    } else {
      Choose("scheme", config.scheme, Scheme::kTp, "all dies read their weights at once");
    }
  }
  if (config.graphs == Graphs::kAuto) {
    Choose("graphs", config.graphs, cpu ? Graphs::kOff : Graphs::kWhole,
           cpu ? "CPU dies have none" : "one launch per token");
  }
  return cpu ? OpenCpuDies(config) : OpenGpuDies(config);
}

absl::StatusOr<Transports> LinkDies(RunConfig& config, const std::vector<Backend*>& dies, int width,
                                    int max_rows) {
  const LinkOptions options = {width, max_rows, absl::Seconds(config.timeout_s)};
  if (dies.size() == 1) {
    if (config.comm == Comm::kAuto) Choose("comm", config.comm, Comm::kNone, "one die exchanges nothing");
    return Transports();
  }
  if (config.dies.kind == DieKind::kCpu) {
    if (config.comm == Comm::kAuto) Choose("comm", config.comm, Comm::kPeer, "CPU dies share their memory");
    return CreateThreadTransports(static_cast<int>(dies.size()), static_cast<size_t>(width) * max_rows,
                                  options.timeout);
  }
  if (config.comm == Comm::kNccl) return CreateNcclTransports(dies, options);
  absl::StatusOr<Transports> peer = CreatePeerTransports(dies, options);
  if (config.comm == Comm::kPeer) return peer;
  if (peer.ok()) {
    Choose("comm", config.comm, Comm::kPeer, "direct writes between the dies passed their trial");
    return peer;
  }
  Choose("comm", config.comm, Comm::kNccl, std::string(peer.status().message()));
  return CreateNcclTransports(dies, options);
}

}  // namespace tandem
