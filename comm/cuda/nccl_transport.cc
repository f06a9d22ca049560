// NCCL, loaded at run time and used within its 2.14 API: no one version serves both a K80 and partitions.
#include <spdlog/spdlog.h>

#include <atomic>
#include <cstdlib>
#include <future>
#include <thread>
#include <utility>

#include "comm/cuda/launch_gate.h"
#include "comm/cuda/transports.h"
#include "kernels/base/status.h"
#include "kernels/cuda/die.h"
#include "kernels/cuda/library.h"

namespace tandem {
namespace {

using cuda::Die;

// The few declarations of nccl.h that are needed, all unchanged since NCCL 2.4.
struct NcclComm;
using NcclResult = int;
constexpr NcclResult kNcclSuccess = 0;
constexpr int kNcclFloat = 7;
constexpr int kNcclSum = 0;

constexpr int kOldestVersion = 21400;
constexpr int kOldestVersionForPartitions = 23000;

struct Api {
  Api() {
    cuda::Library library("libnccl.so.2",
                          "install NCCL, add its folder to LD_LIBRARY_PATH, or use --comm peer");
    library.Require("ncclGetVersion", get_version);
    library.Require("ncclGetErrorString", error_string);
    library.Require("ncclCommInitAll", init_all);
    library.Require("ncclCommGetAsyncError", async_error);
    library.Require("ncclCommAbort", abort);
    library.Require("ncclAllReduce", all_reduce);
    status = library.status();
  }

  absl::Status Check(NcclResult result) const {
    if (result == kNcclSuccess) return absl::OkStatus();
    return absl::InternalError(absl::StrCat("NCCL failed: ", error_string(result),
                                            "; set NCCL_DEBUG=WARN for the cause, or use --comm peer"));
  }

  absl::Status status;
  NcclResult (*get_version)(int*) = nullptr;
  const char* (*error_string)(NcclResult) = nullptr;
  NcclResult (*init_all)(NcclComm**, int, const int*) = nullptr;
  NcclResult (*async_error)(NcclComm*, NcclResult*) = nullptr;
  NcclResult (*abort)(NcclComm*) = nullptr;
  NcclResult (*all_reduce)(const void*, void*, size_t, int, int, NcclComm*, cudaStream_t) = nullptr;
};

const Api& Nccl() {
  static const Api api;
  return api;
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(Die& die, NcclComm* comm, std::shared_ptr<cuda::LaunchGate> gate)
      : die_(die), comm_(comm), gate_(std::move(gate)) {}

  // Aborting also ends a kernel that is waiting for a dead die. It waits for captured graphs to be freed.
  ~NcclTransport() override {
    die_.Bind().IgnoreError();
    Nccl().abort(comm_);
  }

  absl::Status AllReduce(const AllReduceOp& op, const Step& step) override {
    return gate_->Pass(step, [&] {
      const size_t count = static_cast<size_t>(op.width) * step.rows;
      return Nccl().Check(Nccl().all_reduce(op.x, op.x, count, kNcclFloat, kNcclSum, comm_, die_.stream()));
    });
  }

  absl::Status Health() override {
    if (aborted_) return absl::AbortedError("another die failed");
    NcclResult state = kNcclSuccess;
    RETURN_IF_ERROR(Nccl().Check(Nccl().async_error(comm_, &state)));
    return Nccl().Check(state);
  }

  void Abort() override {
    aborted_ = true;
    gate_->Abort();
  }

 private:
  Die& die_;
  NcclComm* comm_;
  std::shared_ptr<cuda::LaunchGate> gate_;
  std::atomic<bool> aborted_ = false;
};

// NCCL takes these only from the environment. What the user has set stays.
void SetDefaults(const Die& die, int sms) {
  const auto set = [](const char* name, const std::string& value) {
    setenv(name, value.c_str(), /*overwrite=*/0);
  };
  set("NCCL_SOCKET_IFNAME", "lo");  // One process needs no network, and no listener.
  set("NCCL_RAS_ENABLE", "0");
  set("NCCL_IB_DISABLE", "1");
  set("NCCL_RUNTIME_CONNECT", "0");       // Connecting allocates, which must not happen while a die waits.
  set("NCCL_GRAPH_MIXING_SUPPORT", "0");  // No plain call is made while a graph is in flight.
  set("NCCL_DEBUG_FILE", "/dev/stderr");  // Standard output is for results.
  if (die.info().kind != DieKind::kPartition) return;
  set("NCCL_MULTI_RANK_GPU_ENABLE", "1");
  set("NCCL_NVLS_ENABLE", "0");
  set("NCCL_MAX_CTAS", std::to_string(std::min(sms, 8)));  // All must be resident at once.
}

// The call cannot be cancelled, so it runs on a thread that is left behind if it never returns.
absl::StatusOr<std::vector<NcclComm*>> Connect(const std::vector<int>& devices, absl::Duration timeout) {
  std::packaged_task<absl::StatusOr<std::vector<NcclComm*>>()> task(
      [devices]() -> absl::StatusOr<std::vector<NcclComm*>> {
        std::vector<NcclComm*> comms(devices.size());
        RETURN_IF_ERROR(
            Nccl().Check(Nccl().init_all(comms.data(), static_cast<int>(devices.size()), devices.data())));
        return comms;
      });
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  const absl::Duration patience = std::max(timeout, absl::Minutes(1));
  if (result.wait_for(absl::ToChronoNanoseconds(patience)) == std::future_status::ready) return result.get();
  return absl::DeadlineExceededError(absl::StrCat("NCCL did not start within ",
                                                  absl::FormatDuration(patience),
                                                  "; set NCCL_DEBUG=INFO for the cause, or use --comm peer"));
}

}  // namespace

absl::StatusOr<std::vector<std::unique_ptr<Transport>>> CreateNcclTransports(
    const std::vector<Backend*>& dies, const LinkOptions& options) {
  Die& first = *static_cast<Die*>(dies[0]);
  SetDefaults(first, first.queue().sms);
  RETURN_IF_ERROR(Nccl().status);
  int version = 0;
  RETURN_IF_ERROR(Nccl().Check(Nccl().get_version(&version)));
  const auto name = [](int code) { return absl::StrCat("NCCL ", code / 10000, ".", code / 100 % 100); };
  const int needed = first.info().kind == DieKind::kPartition ? kOldestVersionForPartitions : kOldestVersion;
  if (version < needed) {
    return absl::UnavailableError(
        absl::StrCat("these dies need ", name(needed), " or newer, and ", name(version),
                     " was found; put a newer one on LD_LIBRARY_PATH, or use --comm peer"));
  }
  spdlog::info("using {}.{}", name(version), version % 100);

  std::vector<int> devices(dies.size());
  for (size_t rank = 0; rank < dies.size(); ++rank) devices[rank] = static_cast<Die*>(dies[rank])->device();
  ASSIGN_OR_RETURN(const std::vector<NcclComm*> comms, Connect(devices, options.timeout));
  const auto gate = std::make_shared<cuda::LaunchGate>(static_cast<int>(dies.size()), options.timeout);
  std::vector<std::unique_ptr<Transport>> ends(dies.size());
  for (size_t rank = 0; rank < dies.size(); ++rank) {
    ends[rank] = std::make_unique<NcclTransport>(*static_cast<Die*>(dies[rank]), comms[rank], gate);
  }
  return ends;
}

}  // namespace tandem
