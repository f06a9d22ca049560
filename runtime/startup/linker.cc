#include "runtime/startup/linker.h"

#include <spdlog/spdlog.h>

#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "comm/mpi/mpi_transport.h"
#include "comm/mpi/world.h"
#include "comm/threads/thread_transport.h"
#include "comm/trial.h"
#include "kernels/base/option.h"
#include "kernels/base/status.h"
#include "kernels/base/watchdog.h"

namespace tandem {
namespace {

constexpr absl::Duration kTrialPatience = absl::Seconds(10);

// Whether the plan, which is for its first transport, holds with `comm` and perhaps with fragments.
bool Fits(const Plan& plan, Comm comm, bool fragments) {
  for (int die = 0; die < plan.links.dies; ++die) {
    const DiePlan& planned = plan.dies[die];
    const size_t added =
        LinkBytes(comm, *plan.config.dies.kind, plan.links, die) + (fragments ? planned.fragment_bytes : 0);
    if (planned.total_bytes - planned.link_bytes + added > planned.capacity_bytes) return false;
  }
  return true;
}

class Linker {
 public:
  Linker(const Plan& plan, Dies& dies, Workers& workers, const Hooks& hooks)
      : config_(plan.config),
        plan_(plan),
        shape_(plan.links),
        comms_(plan.comms),
        dies_(dies),
        ranks_(dies.ranks),
        workers_(workers),
        hooks_(hooks) {
    for (const auto& backend : dies.backends) backends_.push_back(backend.get());
  }

  absl::StatusOr<Transports> Link(Comm& chosen) {
    const bool by_hand = config_.comm != Comm::kAuto;
    if (IsGpu() && ranks_.world != nullptr) {
      RETURN_IF_ERROR(WidenOwnPeerAccess());
    } else if (IsGpu() && shape_.dies > 2 && !AvoidsPeerAccess(config_)) {
      RETURN_IF_ERROR(WidenPeerAccess());
    }
    absl::StatusOr<Transports> ends;
    for (const Comm comm : comms_) {
      ends = TryWithGraphs(comm);
      if (ends.ok()) {
        chosen = comm;
        if (by_hand) return ends;
        const absl::Status& access = dies_.machine.peer_access;
        std::string reason =
            access.ok() ? "the fastest predicted that passed its trial" : std::string{access.message()};
        if (ranks_.world != nullptr) reason = IsGpu() ? "it alone reaches other ranks" : "within each rank";
        spdlog::info("auto: {} {} ({})", Option("comm"), ToString(comm), reason);
        return ends;
      }
      ends =
          absl::Status(ends.status().code(), absl::StrCat(Option("comm"), " ", std::string(ToString(comm)),
                                                          " does not work here: ", ends.status().message()));
      if (!by_hand && ranks_.world == nullptr) spdlog::warn("{}", std::string{ends.status().message()});
    }
    return ends;
  }

  // Why the chosen transport cannot go into graphs, if its trial showed that.
  const absl::Status& capture() const { return capture_; }

 private:
  bool IsGpu() const { return config_.dies.kind != DieKind::kCpu; }

  absl::Status TryAccess(const LinkShape& shape) {
    return OpenRoutes(dies_, AllRoutes(shape), config_, hooks_);
  }

  // The plan was made knowing only the first two dies' link: a GPU can have few peers, so the others are
  // tried once it is known which are needed.
  absl::Status WidenPeerAccess() {
    RETURN_IF_ERROR(TryAccess(shape_));
    if (dies_.machine.peer_access.ok() || config_.comm != Comm::kAuto) return absl::OkStatus();
    const std::string fault(dies_.machine.peer_access.message());
    comms_ = {Comm::kHost};
    if (shape_.group_size == 1 || shape_.routes.empty()) return absl::OkStatus();

    LinkShape groups = shape_;
    groups.routes.clear();
    RETURN_IF_ERROR(TryAccess(groups));
    if (!dies_.machine.peer_access.ok()) return absl::OkStatus();
    spdlog::info("auto: stages hand over through host memory ({})", fault);
    shape_.routes_through_host = true;
    comms_ = {Comm::kPeer, Comm::kHost};
    return absl::OkStatus();
  }

  // NCCL's rings may use any link that the driver offers between two GPUs of a rank, and no other.
  absl::Status WidenOwnPeerAccess() {
    const std::vector<int>& devices = config_.dies.devices;
    const int own = static_cast<int>(devices.size());
    if (own <= 2 || !dies_.machine.peer_access.ok()) return absl::OkStatus();
    std::vector<Route> routes;
    for (int from = 0; from < own; ++from) {
      for (int to = 0; to < own; ++to) {
        if (from == to) continue;
        ASSIGN_OR_RETURN(const bool offered, OffersPeerAccess(devices[from], devices[to]));
        if (offered) routes.push_back({from, to});
      }
    }
    RETURN_IF_ERROR(OpenRoutes(dies_, routes, config_, hooks_));
    if (const absl::Status& access = dies_.machine.peer_access; !access.ok())
      spdlog::warn("no peer access: {}", std::string{access.message()});
    return absl::OkStatus();
  }

  absl::StatusOr<Transports> CreateEnds(Comm comm, absl::Duration timeout) const {
    if (IsGpu()) {
      return CreateGpuTransports(comm, backends_, shape_, dies_.machine.peer_access, timeout,
                                 config_.nccl_lib, ranks_);
    }
    return ranks_.world != nullptr ? CreateMpiTransports(ranks_, comm, shape_, timeout)
                                   : CreateThreadTransports(comm, shape_, timeout);
  }

  // All ranks must take the same turn.
  absl::Status Agreed(const absl::Status& own) const {
    return ranks_.world != nullptr ? ranks_.world->Agree(own) : own;
  }

  // Whether NCCL can be captured depends on its version, the driver and the card. A failed attempt may have
  // spoiled its communicators, so the trial begins again without graphs.
  absl::StatusOr<Transports> TryWithGraphs(Comm comm) {
    capture_ = absl::OkStatus();
    const bool wanted = config_.graphs == Graphs::kAuto || config_.graphs == Graphs::kWhole;
    absl::StatusOr<Transports> ends =
        Try(comm, wanted && (comm == Comm::kNccl || comm == Comm::kNcclSendRecv));
    if (capture_.ok()) return ends;
    if (config_.graphs == Graphs::kAuto) return Try(comm, /*graphs=*/false);
    return absl::FailedPreconditionError(absl::StrCat(
        "it cannot go with ", Option("graphs"), " whole, since NCCL failed in a graph (", capture_.message(),
        "); use ", Option("graphs"), " fragments, or another ", Option("nccl-lib")));
  }

  absl::StatusOr<Transports> Try(Comm comm, bool graphs) {
    const absl::Duration timeout = absl::Seconds(config_.timeout_s);
    if (!Fits(plan_, comm, /*fragments=*/false))
      return absl::ResourceExhaustedError(absl::StrCat("its buffers do not fit; lower ", Option("ctx")));
    RETURN_IF_ERROR(Agreed(absl::OkStatus()));  // Other ranks may still be testing their peer access.
    const int first = ranks_.first_own();
    const std::string hung = "this transport hung in its trial; name another with " + Option("comm");
    const Watchdog watchdog(absl::Minutes(3) + timeout, ToString(comm), hung);
    std::vector<std::optional<Trial>> trials(backends_.size());
    RETURN_IF_ERROR(workers_.RunOnAll([&](int die) -> absl::Status {
      ASSIGN_OR_RETURN(trials[die], Trial::Create(*backends_[die], shape_, first + die));
      return absl::OkStatus();
    }));
    ASSIGN_OR_RETURN(Transports ends, CreateEnds(comm, timeout));
    for (int die = 0; die < static_cast<int>(ends.size()) && hooks_.wrap_transport; ++die) {
      ends[die] = hooks_.wrap_transport(comm, first + die, std::move(ends[die]));
    }
    RETURN_IF_ERROR(Agreed(absl::OkStatus()));
    const absl::Duration patience = std::min(timeout, kTrialPatience);
    const auto on_all = [&](absl::FunctionRef<absl::Status(Trial&, Transport&)> job) {
      return Agreed(workers_.RunOnAll([&](int die) { return job(*trials[die], *ends[die]); },
                                      [&] {
                                        for (const auto& end : ends) end->Abort();
                                      }));
    };
    absl::Status outcome =
        on_all([&](Trial& trial, Transport& end) { return trial.Run(end, patience, hooks_.kernels_run); });
    if (outcome.ok() && graphs) {
      outcome = on_all([](Trial& trial, Transport& end) { return trial.Capture(end); });
      if (outcome.ok()) {
        outcome = on_all(
            [&](Trial& trial, Transport& end) { return trial.Replay(end, patience, hooks_.kernels_run); });
      }
      capture_ = outcome;
      if (outcome.ok()) dies_.trials.swap(trials);
    }
    if (outcome.ok()) return ends;
    RETURN_IF_ERROR(workers_.RunOnAll([&](int die) {
      trials[die]->DropGraphs();
      ends[die].reset();
      return absl::OkStatus();
    }));
    return absl::Status(outcome.code(), absl::StrCat(outcome.message(), "; try another ", Option("comm")));
  }

  const RunConfig& config_;
  const Plan& plan_;
  LinkShape shape_;
  std::vector<Comm> comms_;
  Dies& dies_;
  const Ranks& ranks_;
  Workers& workers_;
  const Hooks& hooks_;
  std::vector<Backend*> backends_;
  absl::Status capture_;
};

}  // namespace

absl::StatusOr<Transports> LinkDies(const Plan& plan, Dies& dies, Workers& workers, const Hooks& hooks,
                                    RunConfig& config) {
  Transports ends;
  absl::Status capture;
  if (plan.links.dies > 1) {
    Linker linker(plan, dies, workers, hooks);
    ASSIGN_OR_RETURN(ends, linker.Link(config.comm));
    capture = linker.capture();
  } else if (config.comm == Comm::kAuto) {
    config.comm = Comm::kNone;
    spdlog::info("auto: {} (one die exchanges nothing)", Option("comm none"));
  }
  if (config.graphs != Graphs::kAuto) return ends;
  std::string reason = "predicted fastest: one launch per token";
  config.graphs = Graphs::kWhole;
  if (config.dies.kind == DieKind::kCpu) {
    config.graphs = Graphs::kOff;
    reason = "CPU dies have none";
  } else if (config.comm == Comm::kCopy) {
    config.graphs = Graphs::kFragments;
    reason = "peer copies cannot be captured";
  } else if (!capture.ok()) {
    config.graphs = Graphs::kFragments;
    reason = absl::StrCat("NCCL failed in a graph, so its calls go between them: ", capture.message());
  }
  if (config.graphs == Graphs::kFragments && !Fits(plan, config.comm, /*fragments=*/true)) {
    config.graphs = Graphs::kOff;
    absl::StrAppend(&reason, "; fragments do not fit, but ", Option("graphs"), " fragments plans for them");
  }
  spdlog::info("auto: {} {} ({})", Option("graphs"), ToString(config.graphs), reason);
  return ends;
}

}  // namespace tandem
