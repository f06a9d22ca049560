#include "tools/serve/server.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <thread>

#include "comm/mpi/world.h"
#include "kernels/base/status.h"
#include "tools/serve/routes.h"

namespace tandem {
namespace {

using std::chrono::milliseconds;

constexpr unsigned kExitSeconds = 8;
constexpr milliseconds kFlushTime(3000);  // For the last events to reach their clients.

// While one exists, the first SIGTERM or SIGINT after Arm is noted, and starts the deadline. Any other ends
// the process, as does the deadline.
class StopSignals {
 public:
  StopSignals() {
    armed_ = requested_ = false;
    exit_status_ = 0;
    struct sigaction action = {};
    action.sa_handler = Handle;
    action.sa_flags = SA_RESTART;
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &previous_[i]);
  }
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  ~StopSignals() {
    alarm(0);
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &previous_[i], nullptr);
  }

  static void Arm() { armed_ = true; }

  static void StartFailing(std::chrono::seconds notice) {
    exit_status_ = 1;
    if (!requested_) alarm(kExitSeconds + notice.count());
  }

  static void AwaitRequestOr(const std::function<bool()>& condition) {
    while (!requested_ && !condition()) std::this_thread::sleep_for(milliseconds(50));
  }

 private:
  static void Handle(int signal) {
    if (signal == SIGALRM || !armed_.exchange(false)) _exit(exit_status_);
    requested_ = true;
    alarm(kExitSeconds);
  }

  static constexpr std::array<int, 3> kSignals = {SIGTERM, SIGINT, SIGALRM};
  static inline std::atomic<bool> armed_;
  static inline std::atomic<bool> requested_;
  static inline std::atomic<int> exit_status_;
  std::array<struct sigaction, kSignals.size()> previous_ = {};
};

absl::Status Run(HttpServer& server, Routes& routes, ServerOptions options, LoadedModel loaded) {
  ServedModel& model = loaded.model;
  model.engine = loaded.engine->info();
  if (const size_t room = options.scheduler.host_bytes.value_or(0);
      !model.engine.rewindable && room > 0 && room < model.engine.snapshot_bytes) {
    spdlog::warn("--snapshot-mib holds no saved state, so few prompts will be reused; raise it to {} or more",
                 ((model.engine.snapshot_bytes - 1) >> 20) + 1);
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<Chat> chat,
                   Chat::Start(model, std::move(loaded.engine), options.scheduler));
  Scheduler& scheduler = chat->scheduler();
  Pipeline pipeline(server, routes, *chat, model, loaded.reports.get());
  StopSignals::Arm();
  server.Post([&] { routes.Open(model, pipeline); });
  spdlog::info("ready at {}, for {} at once with up to {} tokens of context each", server.url(),
               model.engine.config.sequences, model.engine.config.context);

  World* const ranks = options.ranks;
  StopSignals::AwaitRequestOr(
      [&] { return !scheduler.failure().ok() || (ranks != nullptr && !ranks->failure().ok()); });
  absl::Status failure = scheduler.failure();
  if (failure.ok() && ranks != nullptr) {
    // A launcher's SIGTERM may mean that a rank has died, and a step may still be waiting for it.
    failure = ranks->CallRoll();
    if (!failure.ok()) server.Post([&pipeline, failure] { pipeline.FailAll(failure); });
  }
  if (failure.ok()) {
    server.Post(
        [&] { routes.Close(absl::UnavailableError("the server is stopping; try again once it is back")); });
  } else {
    StopSignals::StartFailing(options.failure_notice);
    // The cause is for the log and the requests that met it, since /health needs no key.
    server.Post([&] {
      routes.Close(absl::InternalError("a die has failed, so the server is stopping; see its log"));
    });
    spdlog::error("{}", std::string{failure.message()});
    const auto end = std::chrono::steady_clock::now() + options.failure_notice;
    StopSignals::AwaitRequestOr([&] { return std::chrono::steady_clock::now() >= end; });
  }
  server.Stop(kFlushTime);
  scheduler.Shutdown();
  return failure.ok() ? failure
                      : absl::InternalError("stopped because a die has failed; start the server again");
}

}  // namespace

absl::Status Serve(ServerOptions options,
                   const std::function<absl::StatusOr<LoadedModel>(const std::string& url)>& load) {
  const StopSignals signals;
  ASSIGN_OR_RETURN(const std::unique_ptr<HttpServer> server,
                   HttpServer::Listen(options.host, options.port, options.limits));
  if (!server->loopback() && !options.access.has_key()) {
    spdlog::warn("anyone who can reach {} may use the model; set --api-key or TANDEM_API_KEY", server->url());
  }
  Routes routes(options.access, server->loopback());
  server->Start(routes);
  absl::StatusOr<LoadedModel> loaded = load(server->url());
  absl::Status status = loaded.ok() ? Run(*server, routes, options, *std::move(loaded)) : loaded.status();
  server->Stop(milliseconds(0));
  return status;
}

}  // namespace tandem
