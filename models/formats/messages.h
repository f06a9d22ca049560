// Pieces of error messages.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace tandem {

// Text from a file or a server, in quotes, shortened and with control characters escaped.
std::string Quoted(std::string_view text);

// As in "14.0 GiB".
std::string HumanBytes(uint64_t bytes);

// "PATH FAULT; download it again".
absl::Status Damaged(const std::string& path, const std::string& fault);

// "cannot ACTION PATH: REASON", from an errno value.
absl::Status FileError(int error, const std::string& action, const std::string& path);

}  // namespace tandem
