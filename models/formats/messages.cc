#include "models/formats/messages.h"

#include <cerrno>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace tandem {

std::string HumanBytes(uint64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " bytes");
  auto size = static_cast<double>(bytes) / 1024;
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    if (size < 1024) return absl::StrFormat("%.1f %s", size, unit);
    size /= 1024;
  }
  return absl::StrFormat("%.1f TiB", size);
}

absl::Status Damaged(const std::string& path, const std::string& fault) {
  return absl::DataLossError(absl::StrCat(path, " ", fault, "; download it again"));
}

absl::Status FileError(int error, const std::string& action, const std::string& path) {
  const std::string message =
      absl::StrCat("cannot ", action, " ", path, ": ", std::generic_category().message(error));
  if (error == ENOSPC || error == EDQUOT || error == EFBIG) {
    return absl::ResourceExhaustedError(message + "; free some space or choose another disk");
  }
  if (error == ENOENT || error == ENOTDIR) return absl::NotFoundError(message + "; check the path");
  if (error == EACCES || error == EPERM || error == EROFS) {
    return absl::PermissionDeniedError(message + "; check the permissions");
  }
  if (error == EISDIR) return absl::FailedPreconditionError(message + "; give the name of a file");
  return absl::UnavailableError(message);
}

}  // namespace tandem
