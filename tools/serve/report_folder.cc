#include "tools/serve/report_folder.h"

#include <spdlog/spdlog.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "absl/time/clock.h"
#include "models/formats/messages.h"
#include "models/formats/output_file.h"
#include "tools/report/provenance.h"
#include "tools/serve/dialect.h"

namespace tandem {

absl::Status ReportFolder::Prepare(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (fs::create_directories(path, error)) fs::permissions(path, fs::perms::owner_all, error);
  if (error) return FileError(error.value(), "make the --report-dir", path);
  return OutputFile::Create(path + "/" + RandomId("trial-"), 0).status();  // Never committed.
}

ReportFolder::ReportFolder(std::string path, const std::string& model, const Checkpoint& checkpoint,
                           EngineInfo info)
    : path_(std::move(path)),
      info_(std::move(info)),
      opening_(JsonText(StartReport("tandem.run", model, checkpoint, info_))) {
  WarmUp(*sensors_, info_);
}

bool ReportFolder::Save(std::shared_ptr<RunRecorder> recorder) {
  return writer_.Add([this, recorder = std::move(recorder), ended = absl::Now()] {
    const std::string time = absl::FormatTime("%Y%m%dT%H%M%E3SZ-", ended, absl::UTCTimeZone());
    const std::string file = path_ + "/" + time + RandomId("").substr(0, 6) + ".json";
    const absl::Status status = WriteWholeFile(file, ReportText(recorder->Finish(Json::parse(opening_))));
    if (!status.ok()) spdlog::warn("a report is lost: {}", std::string{status.message()});
  });
}

}  // namespace tandem
