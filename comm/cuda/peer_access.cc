// A driver's "yes" proves nothing: with an IOMMU or ACS in the way, peer traffic can vanish silently.
#include <algorithm>
#include <utility>

#include "comm/cuda/links.h"
#include "comm/link_child.h"
#include "kernels/base/deadline.h"
#include "kernels/base/option.h"
#include "kernels/base/watchdog.h"
#include "kernels/cuda/device/errors.h"

namespace tandem {
namespace {

using cuda::Die;

constexpr int kWords = 4096;
constexpr size_t kBytes = kWords * sizeof(float);
constexpr int kRounds = 2;
constexpr absl::Duration kPatience = absl::Seconds(5);

absl::Status Broken(const Die& from, const Die& to, const std::string& fault) {
  return absl::DataLossError(absl::StrCat("test data between ", from.info().name, " and ", to.info().name,
                                          " ", fault, "; ", PeerAccessRemedy()));
}

// Sends patterns from one die to another in each way that a transport or streaming would.
class RouteTest {
 public:
  RouteTest(Die& from, Die& to) : from_(from), to_(to) {}

  absl::Status Run(bool by_kernel) {
    RETURN_IF_ERROR(to_.Bind());
    ASSIGN_OR_RETURN(far_, to_.Allocate(kBytes));
    RETURN_IF_ERROR(from_.Bind());
    ASSIGN_OR_RETURN(near_, from_.Allocate(kBytes));
    ASSIGN_OR_RETURN(host_, from_.AllocateHost(kBytes));
    const auto copy = [&] {
      return cuda::ToStatus(
          cudaMemcpyPeerAsync(far_.get(), to_.device(), near_.get(), from_.device(), kBytes, from_.stream()),
          "cudaMemcpyPeerAsync");
    };
    const auto store = [&] { return MoveByKernel(near_, far_); };
    const auto load = [&] { return MoveByKernel(far_, near_); };
    for (int round = 0; round < kRounds; ++round) {
      RETURN_IF_ERROR(Check("a copy", from_, near_, to_, far_, copy));
      if (!by_kernel) continue;
      RETURN_IF_ERROR(Check("a kernel's stores", from_, near_, to_, far_, store));
      RETURN_IF_ERROR(Check("a kernel's loads", to_, far_, from_, near_, load));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status MoveByKernel(const Memory& source, const Memory& target) {
    const Message message = {{{reinterpret_cast<float*>(source.get()), kWords, kWords}}, 1};
    cuda::LaunchPack(from_.queue(), message, 1, reinterpret_cast<float*>(target.get()));
    return from_.TakeLaunchError();
  }

  absl::Status Do(Die& die, const char* how, absl::FunctionRef<absl::Status()> enqueue) {
    RETURN_IF_ERROR(die.Bind());
    RETURN_IF_ERROR(enqueue());
    Deadline deadline(kPatience);
    return die.Finish([&] {
      return deadline.Passed() ? Broken(from_, to_, absl::StrCat("hung in ", how)) : absl::OkStatus();
    });
  }

  // Each die fills or reads its own buffer; `move` always runs on the first.
  absl::Status Check(const char* how, Die& writer, const Memory& source, Die& reader, const Memory& target,
                     absl::FunctionRef<absl::Status()> move) {
    auto* words = reinterpret_cast<uint32_t*>(host_.get());
    const auto pattern = [seed = ++checks_](uint32_t index) { return (seed * kWords + index) * 0x9E3779B1U; };
    for (int i = 0; i < kWords; ++i) words[i] = pattern(i);
    RETURN_IF_ERROR(Do(writer, how, [&] { return writer.Copy(source.get(), words, kBytes); }));
    RETURN_IF_ERROR(Do(from_, how, move));
    RETURN_IF_ERROR(Do(reader, how, [&] { return reader.Copy(words, target.get(), kBytes); }));
    for (int i = 0; i < kWords; ++i) {
      if (words[i] != pattern(i)) return Broken(from_, to_, absl::StrCat("did not arrive intact by ", how));
    }
    return absl::OkStatus();
  }

  Die& from_;
  Die& to_;
  Memory near_, far_, host_;
  uint32_t checks_ = 0;
};

// The routes between different GPUs, by their ordinals; none unless the driver offers every one.
absl::StatusOr<std::vector<Route>> IfAllOffered(const std::vector<Die*>& dies,
                                                const std::vector<Route>& routes) {
  std::vector<Route> ordinals;
  for (const Route& route : routes) {
    const Route between = {dies[route.from]->device(), dies[route.to]->device()};
    if (between.from == between.to) continue;
    ASSIGN_OR_RETURN(const bool offered, OffersPeerAccess(between.from, between.to));
    if (!offered) return std::vector<Route>();
    ordinals.push_back(between);
  }
  return ordinals;
}

class Access final : public PeerAccess {
 public:
  ~Access() override { Disable(); }
  const absl::Status& status() const override { return status_; }

  // A link that is missing or broken is a finding, which goes in status(); other faults are errors.
  absl::Status Try(const std::vector<Die*>& dies, const std::vector<Route>& routes, bool by_kernel) {
    ASSIGN_OR_RETURN(const std::vector<Route> offered, IfAllOffered(dies, routes));
    status_ = TestLinkInChild(offered);
    for (const Route& route : routes) {
      const Watchdog watchdog(absl::Minutes(1), "enabling peer access", Watchdog::kDriverHung);
      if (status_.ok()) status_ = Enable(*dies[route.from], *dies[route.to]);
    }
    const std::string hung =
        "a test of peer access hung; turn off the IOMMU and PCIe ACS, or use " + Option("comm host");
    for (const Route& route : routes) {
      // A transfer that hangs blocks its die for good, so this process has nothing to fall back to.
      const Watchdog watchdog(4 * kPatience, dies[route.from]->info().name, hung);
      if (status_.ok()) status_ = RouteTest(*dies[route.from], *dies[route.to]).Run(by_kernel);
    }
    if (!status_.ok()) Disable();
    return absl::IsUnavailable(status_) || absl::IsDataLoss(status_) ? absl::OkStatus() : status_;
  }

 private:
  absl::Status Enable(Die& from, const Die& to) {
    if (from.device() == to.device()) return absl::OkStatus();
    RETURN_IF_ERROR(from.Bind());
    ASSIGN_OR_RETURN(const bool offered, OffersPeerAccess(from.device(), to.device()));
    const cudaError_t error =
        offered ? cudaDeviceEnablePeerAccess(to.device(), 0) : cudaErrorPeerAccessUnsupported;
    cudaGetLastError();
    if (error == cudaSuccess) enabled_.emplace_back(from.device(), to.device());
    if (error == cudaSuccess || error == cudaErrorPeerAccessAlreadyEnabled) return absl::OkStatus();
    return absl::UnavailableError(
        absl::StrCat(from.info().name, " has no peer access to ", to.info().name,
                     error == cudaErrorTooManyPeers ? ", as it has too many peers" : "",
                     "; see nvidia-smi topo -m, and check the IOMMU and PCIe ACS settings. With ",
                     Option("comm host"), " it is not needed"));
  }

  void Disable() {
    for (const auto& [from, to] : std::exchange(enabled_, {})) {
      const Watchdog watchdog(absl::Minutes(1), "disabling peer access", Watchdog::kDriverHung);
      cudaSetDevice(from);
      cudaDeviceDisablePeerAccess(to);
    }
  }

  std::vector<std::pair<int, int>> enabled_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<bool> OffersPeerAccess(int from, int to) {
  int offered = 0;
  RETURN_IF_CUDA_ERROR(cudaDeviceCanAccessPeer(&offered, from, to));
  return offered != 0;
}

// The runtime has no word for it, but PCIe peers have no native atomics.
absl::StatusOr<bool> HasNvlink(int first, int second) {
  ASSIGN_OR_RETURN(const bool offered, OffersPeerAccess(first, second));
  int atomics = 0;
  if (offered)
    RETURN_IF_CUDA_ERROR(
        cudaDeviceGetP2PAttribute(&atomics, cudaDevP2PAttrNativeAtomicSupported, first, second));
  return atomics != 0;
}

absl::StatusOr<std::unique_ptr<PeerAccess>> TryPeerAccess(const std::vector<Backend*>& dies,
                                                          const std::vector<Route>& routes, bool by_kernel) {
  auto access = std::make_unique<Access>();
  RETURN_IF_ERROR(access->Try(cuda::AsDies(dies), routes, by_kernel));
  return access;
}

}  // namespace tandem
