#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "kernels/base/progress.h"

namespace tandem {

// The cached GGUF file or folder for "OWNER/NAME[:QUANT]". The hub is asked only if the cache lacks it.
absl::StatusOr<std::string> FetchFromHub(const std::string& reference, const Progress& progress);

}  // namespace tandem
