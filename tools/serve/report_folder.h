// --report-dir: a tandem.run report for each reply.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "models/checkpoint.h"
#include "tools/report/recorder.h"
#include "tools/serve/worker.h"

namespace tandem {

class ReportFolder {
 public:
  // Makes the folder if need be, for its owner alone, and fails unless a file can be written there.
  static absl::Status Prepare(const std::string& path);

  ReportFolder(std::string path, const std::string& model, const Checkpoint& checkpoint, EngineInfo info);

  std::unique_ptr<RunRecorder> NewRecorder() { return std::make_unique<RunRecorder>(info_, *sensors_); }

  // Writes on a thread of its own, and logs a failure. False if too many reports are waiting for the disk.
  [[nodiscard]] bool Save(std::shared_ptr<RunRecorder> recorder);

 private:
  const std::string path_;
  const EngineInfo info_;
  const std::string opening_;  // What all the reports share, as JSON.
  const std::unique_ptr<Sensors> sensors_ = OpenSensors();
  Worker writer_{256};
};

}  // namespace tandem
