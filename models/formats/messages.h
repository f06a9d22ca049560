// Pieces of error messages.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "models/quoted.h"

namespace tandem {

// As in "14.0 GiB".
std::string HumanBytes(uint64_t bytes);

// "PATH FAULT; download it again".
absl::Status Damaged(const std::string& path, const std::string& fault);

// "cannot ACTION PATH: REASON", from an errno value.
absl::Status FileError(int error, const std::string& action, const std::string& path);

}  // namespace tandem
