#include "tools/cli/ranks.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <csignal>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "comm/mpi/launcher.h"
#include "kernels/base/status.h"
#include "runtime/startup/startup.h"
#include "tools/cli/model_flags.h"

namespace tandem {
namespace {

World* joined_ranks = nullptr;  // Never destroyed, since a thread of its own may be stuck in MPI.

absl::Status JoinRanks(int launched, const RunConfig& config) {
  UndoDefaultBinding();
  ASSIGN_OR_RETURN(std::unique_ptr<MpiCalls> mpi, LoadMpi());
  ASSIGN_OR_RETURN(std::unique_ptr<World> world,
                   World::Join(std::move(mpi), TANDEM_VERSION, BootId(), absl::Seconds(config.timeout_s)));
  joined_ranks = world.release();
  if (joined_ranks->size() == launched) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(launched, " processes were started, but MPI finds ", joined_ranks->size(),
                   "; use the mpirun of the MPI that tandem was built with, or srun --mpi=pmix"));
}

// A launcher signals every rank, and rank 0 needs the others while it ends its replies.
void LeaveSignalsToRankZero() {
  constexpr unsigned kGraceSeconds = 10;
  std::signal(SIGINT, SIG_IGN);
  std::signal(SIGTERM, [](int) { alarm(kGraceSeconds); });
}

absl::Status LendDies(World& world, const ModelFlags& flags) {
  spdlog::set_level(spdlog::level::warn);
  spdlog::set_pattern(
      absl::StrCat("%l: ", absl::StrReplaceAll(world.Name(world.rank()), {{"%", "%%"}}), ": %v"));
  LeaveSignalsToRankZero();
  Hooks hooks;
  hooks.world = &world;
  world.Fail(FollowEngine([&] { return OpenCheckpoint(flags.model); }, flags.config, hooks));
  return world.AwaitEnd();
}

}  // namespace

absl::Status RunOnRanks(Command& command) {
  const int launched = LaunchedRanks();
  if (launched <= 1) return command.Run();
  const ModelFlags* flags = command.shared_model();
  if (flags == nullptr) {
    return UsageError(
        absl::StrCat("'", command.about().name, "' cannot run as ", launched,
                     " ranks, as only run, serve, bench and score can; start it without mpirun or "
                     "srun"));
  }
  RETURN_IF_ERROR(JoinRanks(launched, flags->config));
  World& world = *joined_ranks;
  return world.rank() == 0 ? command.Run() : LendDies(world, *flags);
}

World* JoinedRanks() { return joined_ranks; }

absl::Status FinishRanks() { return joined_ranks != nullptr ? joined_ranks->Finish() : absl::OkStatus(); }

void AbortRanks(int exit_status) {
  if (joined_ranks != nullptr) joined_ranks->Abort(exit_status);
}

}  // namespace tandem
