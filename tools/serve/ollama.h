// Ollama's routes.
#pragma once

#include <string>
#include <string_view>

#include "tools/serve/job.h"

namespace tandem::ollama {

absl::StatusOr<Job> ReadChat(std::string_view body, const ServedModel& model);
absl::StatusOr<Job> ReadGenerate(std::string_view body, const ServedModel& model);
absl::StatusOr<Job> ReadShow(std::string_view body, const ServedModel& model);

std::string Version(const ServedModel& model);

// For /api/tags and /api/ps alike, since the one model is always loaded.
std::string Models(const ServedModel& model);

std::string Error(std::string_view message);

}  // namespace tandem::ollama
