// The server's life: listen, load, serve, stop.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "runtime/scheduler.h"
#include "tools/serve/access.h"
#include "tools/serve/http.h"
#include "tools/serve/report_folder.h"
#include "tools/serve/served_model.h"

namespace tandem {

class World;

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8080;
  HttpLimits limits;
  Access access;
  SchedulerOptions scheduler;
  std::chrono::seconds failure_notice{2};  // How long /health tells of a failed die before Serve returns.
  World* ranks = nullptr;  // Of the engine, if it has several. One that fails ends even an idle server.
};

struct LoadedModel {
  ServedModel model;
  std::unique_ptr<Engine> engine;
  std::unique_ptr<ReportFolder> reports;  // May be null.
};

// Calls `load`, with the server's URL, once it listens. Returns after SIGTERM or SIGINT, or with an error
// after a die has failed. Neither loading nor a die that hangs can be interrupted, so those signals end the
// whole process during the one, and after a deadline in any case.
absl::Status Serve(ServerOptions options,
                   const std::function<absl::StatusOr<LoadedModel>(const std::string& url)>& load);

}  // namespace tandem
