#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace tandem {

// The environment, read as Hugging Face's own client reads it.
struct HubSettings {
  std::string endpoint;  // With no slash at the end.
  std::string cache;
  std::string token;  // May be empty, as may the next two.
  std::string ca_file;
  std::string ca_folder;
  bool offline = false;
  int stall_s = 30;  // How long a connection may stay silent.

  static absl::StatusOr<HubSettings> FromEnvironment();
};

}  // namespace tandem
