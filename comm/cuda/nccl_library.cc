#include "comm/cuda/nccl_library.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "comm/cuda/transports.h"
#include "comm/nccl_output.h"
#include "kernels/base/deadline.h"
#include "kernels/base/option.h"
#include "kernels/base/status.h"
#include "kernels/cuda/device/errors.h"
#include "kernels/cuda/device/library.h"

namespace tandem::cuda {
namespace {

constexpr int kOldestVersion = 21400;
constexpr int kOldestVersionForPartitions = 23000;
constexpr int kOldestVersionWithPools = 22300;  // It makes a memory pool for every communicator.
constexpr int kOldestKnownQuietVersion = 22203;

std::atomic<bool> may_divert_output{false};

std::string VersionName(int version) {
  return absl::StrCat("NCCL ", version / 10000, ".", version / 100 % 100, ".", version % 100);
}

std::string OrAnotherComm() { return ", or change " + Option("comm"); }

// NCCL takes settings only from the environment. What the user has set stays.
void SetDefault(const char* name, const std::string& value) { setenv(name, value.c_str(), /*overwrite=*/0); }

// Empty if the user has taken the log over.
std::string RedirectLog() {
  std::string path;
  if (std::getenv("NCCL_DEBUG") == nullptr && std::getenv("NCCL_DEBUG_FILE") == nullptr) {
    path = absl::StrCat("/proc/self/fd/", memfd_create("nccl-log", MFD_CLOEXEC));
    SetDefault("NCCL_DEBUG", "INFO");
    SetDefault("NCCL_DEBUG_SUBSYS", "INIT,P2P,SHM");
    SetDefault("NCCL_DEBUG_FILE", path);
  }
  SetDefault("NCCL_DEBUG_FILE", "/dev/stderr");  // Standard output is for results.
  return path;
}

// While it lives, standard output goes to standard error.
class DivertedOutput {
 public:
  DivertedOutput() : saved_(fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)) {
    std::fflush(stdout);
    if (saved_ >= 0) dup2(STDERR_FILENO, STDOUT_FILENO);
  }
  DivertedOutput(const DivertedOutput&) = delete;
  DivertedOutput& operator=(const DivertedOutput&) = delete;
  ~DivertedOutput() {
    if (saved_ < 0) return;
    std::fflush(stdout);
    dup2(saved_, STDOUT_FILENO);
    close(saved_);
  }

 private:
  const int saved_;
};

absl::StatusOr<Nccl> Load(std::string file) {
  static const std::string log_path = RedirectLog();
  Nccl nccl;
  nccl.log_path = log_path;

  // The loader does not look for a bare name in the current folder.
  if (!absl::StrContains(file, '/') && access(file.c_str(), F_OK) == 0) file.insert(0, "./");
  Library library(
      file.empty() ? "libnccl.so.2" : file,
      absl::StrCat("install NCCL and name its libnccl.so.2 with ", Option("nccl-lib"), OrAnotherComm()));
  library.Require("ncclGetVersion", nccl.get_version);
  library.Require("ncclGetErrorString", nccl.error_string);
  library.Require("ncclCommInitAll", nccl.init_all);
  library.Require("ncclGetUniqueId", nccl.get_unique_id);
  library.Require("ncclCommInitRank", nccl.init_rank);
  library.Require("ncclCommGetAsyncError", nccl.async_error);
  library.Require("ncclCommAbort", nccl.abort);
  library.Require("ncclAllReduce", nccl.all_reduce);
  library.Require("ncclSend", nccl.send);
  library.Require("ncclRecv", nccl.receive);
  library.Require("ncclGroupStart", nccl.group_start);
  library.Require("ncclGroupEnd", nccl.group_end);
  RETURN_IF_ERROR(library.status());
  RETURN_IF_ERROR(nccl.Check(nccl.get_version(&nccl.version)));
  return nccl;
}

// `start` cannot be cancelled, so it runs on a thread that is left behind if it never returns.
absl::StatusOr<std::vector<Nccl::Comm>> StartComms(const Nccl& nccl, size_t count,
                                                   std::function<absl::Status(NcclComm** handles)> start,
                                                   absl::Duration timeout, Nccl::KeepWaiting keep_waiting) {
  using Outcome = absl::StatusOr<std::vector<Nccl::Comm>>;
  std::packaged_task<Outcome()> task([&nccl, count, start = std::move(start)]() -> Outcome {
    std::vector<NcclComm*> handles(count);
    RETURN_IF_ERROR(start(handles.data()));
    std::vector<Nccl::Comm> comms;
    comms.reserve(handles.size());
    for (NcclComm* handle : handles) comms.emplace_back(handle, nccl.abort);
    return comms;
  });
  std::future<Outcome> outcome = task.get_future();
  std::optional<DivertedOutput> diverted;
  if (may_divert_output && nccl.version < kOldestKnownQuietVersion) diverted.emplace();
  std::thread(std::move(task)).detach();
  const absl::Duration patience = std::max(timeout, absl::Minutes(1));
  for (Deadline deadline(patience); !deadline.Passed();) {
    if (outcome.wait_for(absl::ToChronoNanoseconds(RunningTime::kNap)) == std::future_status::ready)
      return outcome.get();
    RETURN_IF_ERROR(keep_waiting());
  }
  return absl::DeadlineExceededError(absl::StrCat("NCCL did not start within ",
                                                  absl::FormatDuration(patience),
                                                  "; set NCCL_DEBUG=INFO for the cause", OrAnotherComm()));
}

}  // namespace

absl::StatusOr<const Nccl*> Nccl::Open(const Use& use) {
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  if (!use.network) {
    SetDefault("NCCL_SOCKET_IFNAME", "lo");
    SetDefault("NCCL_IB_DISABLE", "1");
  }
  SetDefault("NCCL_RAS_ENABLE", "0");       // It would be one more listener.
  SetDefault("NCCL_RUNTIME_CONNECT", "0");  // Connecting allocates, which must not happen while a die waits.
  SetDefault("NCCL_GRAPH_MIXING_SUPPORT", "0");  // No plain call is made while a graph is in flight.
  if (!use.peer_access) setenv("NCCL_P2P_DISABLE", "1", /*overwrite=*/1);
  if (use.partition_sms > 0) {
    SetDefault("NCCL_MULTI_RANK_GPU_ENABLE", "1");
    SetDefault("NCCL_NVLS_ENABLE", "0");
    SetDefault("NCCL_MAX_CTAS",
               std::to_string(std::min(use.partition_sms, 8)));  // All must be resident at once.
  }
  static std::map<std::string, absl::StatusOr<Nccl>> loaded;
  if (loaded.count(use.library) == 0) loaded.emplace(use.library, Load(use.library));
  const absl::StatusOr<Nccl>& nccl = loaded.at(use.library);
  RETURN_IF_ERROR(nccl.status());
  const int needed = use.partition_sms > 0 ? kOldestVersionForPartitions : kOldestVersion;
  if (nccl->version >= needed) return &*nccl;
  return absl::UnavailableError(absl::StrCat("these dies need ", VersionName(needed), " or newer, and ",
                                             VersionName(nccl->version), " was found; name a newer one with ",
                                             Option("nccl-lib"), OrAnotherComm()));
}

absl::Status Nccl::CheckRunsOn(int device) const {
  int pools = 0;
  RETURN_IF_CUDA_ERROR(cudaDeviceGetAttribute(&pools, cudaDevAttrMemoryPoolsSupported, device));
  if (pools != 0 || version < kOldestVersionWithPools) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat(VersionName(version), " needs CUDA's memory pools, which cuda:", device,
                   " lacks, as Kepler and Maxwell cards do; name an NCCL from 2.14 "
                   "to 2.22 with ",
                   Option("nccl-lib"), " (tools/start.sh fetches 2.22.3)", OrAnotherComm()));
}

absl::Status Nccl::Check(Result result) const {
  if (result == 0) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("NCCL failed: ", error_string(result),
                                          "; set NCCL_DEBUG=WARN for the cause", OrAnotherComm()));
}

absl::StatusOr<std::vector<Nccl::Comm>> Nccl::Connect(const std::vector<int>& devices,
                                                      absl::Duration timeout) const {
  const auto start = [this, devices](NcclComm** handles) {
    return Check(init_all(handles, static_cast<int>(devices.size()), devices.data()));
  };
  return StartComms(*this, devices.size(), start, timeout, absl::OkStatus);
}

// Each call takes the current device, and would wait for all other ranks if it were not in a group.
absl::StatusOr<std::vector<Nccl::Comm>> Nccl::Join(const UniqueId& id, int size, int first,
                                                   const std::vector<int>& devices, absl::Duration timeout,
                                                   KeepWaiting keep_waiting) const {
  const auto start = [this, id, size, first, devices](NcclComm** handles) {
    RETURN_IF_ERROR(Check(group_start()));
    absl::Status queued;
    for (int index = 0; index < static_cast<int>(devices.size()) && queued.ok(); ++index) {
      queued = ToStatus(cudaSetDevice(devices[index]), "selecting a die");
      if (queued.ok()) queued = Check(init_rank(&handles[index], size, id, first + index));
    }
    queued.Update(Check(group_end()));  // Also after a failure.
    return queued;
  };
  return StartComms(*this, devices.size(), start, timeout, keep_waiting);
}

std::string Nccl::DescribeRoute() const {
  if (log_path.empty())
    return absl::StrCat(VersionName(version), "; its route is in the log that NCCL_DEBUG asks for");
  std::set<std::string> routes;
  std::ifstream log(log_path);
  for (std::string line; std::getline(log, line);) {
    if (absl::StrContains(line, " via P2P")) routes.insert("peer access (P2P)");
    if (absl::StrContains(line, " via SHM") || absl::StrContains(line, " via direct shared memory"))
      routes.insert("host memory (SHM)");
    if (absl::StrContains(line, " via NET"))
      routes.insert(absl::StrContains(line, " via NET/IB") ? "InfiniBand (NET)" : "sockets (NET)");
  }
  return absl::StrCat(VersionName(version), " through ",
                      routes.empty() ? "a route that its log does not name" : absl::StrJoin(routes, " and "));
}

}  // namespace tandem::cuda

void tandem::DivertOutputWhileNcclStarts(bool divert) { cuda::may_divert_output = divert; }
