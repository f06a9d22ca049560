#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/base/progress.h"
#include "models/formats/gguf_header.h"

namespace tandem {

// The cached GGUF file or folder for "OWNER/NAME[:QUANT]". The hub is asked only if the cache lacks it, or
// its MTP file.
absl::StatusOr<std::string> FetchFromHub(const std::string& reference, const Progress& progress);

// Where the model that FetchFromHub would give is described. One of the first three is set.
struct HubModel {
  std::string cached;  // Its path, if the cache has all of it.
  std::vector<RemoteFile> gguf;
  std::optional<RemoteFile> config;  // Of a safetensors repository.
  std::optional<RemoteFile> mtp;     // A GGUF model's MTP file, unless the cache has both.
};

// Fetches no file, and writes nothing to the cache.
absl::StatusOr<HubModel> LocateOnHub(const std::string& reference);

}  // namespace tandem
