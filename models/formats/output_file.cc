#include "models/formats/output_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <cstdio>
#include <filesystem>
#include <random>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/formats/messages.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kNewFileMode = 0666;  // Less the umask.

// Where a write to `path` would land, even through a link to a file that does not exist yet.
fs::path FollowLinks(fs::path path) {
  constexpr int kMostLinks = 40;
  for (int i = 0; i < kMostLinks; ++i) {
    std::error_code not_a_link;
    const fs::path next = fs::read_symlink(path, not_a_link);
    if (not_a_link) break;
    path = path.parent_path() / next;
  }
  return path;
}

std::string FolderOf(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

std::string TemporaryBeside(const fs::path& path) {
  return absl::StrCat(FolderOf(path), "/.tandem-", getpid(), "-", std::random_device()(), ".part");
}

}  // namespace

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const std::string& path,
                                                               uint64_t expected_bytes) {
  std::unique_ptr<OutputFile> file(new OutputFile(path));
  struct stat old = {};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (!exists && (errno != ENOENT || path.empty())) return FileError(errno, "write", path);
  if (exists && !S_ISREG(old.st_mode)) {
    file->descriptor_ = Descriptor(open(path.c_str(), O_WRONLY | O_CLOEXEC));
    if (!file->descriptor_.valid()) return FileError(errno, "write", path);
    return file;
  }
  if (exists && access(path.c_str(), W_OK) != 0) return FileError(errno, "write", path);

  file->target_ = FollowLinks(path);
  const std::string folder = FolderOf(file->target_);
  // A file without a name vanishes however the process ends. Naming it later takes /proc.
  int fd = -1;
  if (access("/proc/self/fd", X_OK) == 0)
    fd = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kNewFileMode);
  if (fd < 0) {
    const std::string temporary = TemporaryBeside(file->target_);
    fd = open(temporary.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kNewFileMode);
    if (fd < 0) return FileError(errno, "write", path);
    file->temporary_ = temporary;
  }
  file->descriptor_ = Descriptor(fd);
  if (exists) fchmod(fd, old.st_mode & 0777);  // Some file systems have no modes.
  RETURN_IF_ERROR(CheckFreeSpace(folder, expected_bytes));
  return file;
}

OutputFile::~OutputFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

absl::Status OutputFile::Write(std::string_view bytes) {
  const int error = descriptor_.WriteAll(bytes);
  return error == 0 ? absl::OkStatus() : FileError(error, "write", path_);
}

absl::Status OutputFile::Commit() {
  if (!target_.empty()) {
    // An old file is given up only for data that is on the disk.
    if (access(target_.c_str(), F_OK) == 0 && fdatasync(descriptor_.get()) != 0) {
      return FileError(errno, "write", path_);
    }
    if (temporary_.empty()) {
      const std::string unnamed = absl::StrCat("/proc/self/fd/", descriptor_.get());
      const std::string temporary = TemporaryBeside(target_);
      if (linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, temporary.c_str(), AT_SYMLINK_FOLLOW) != 0) {
        return FileError(errno, "write", path_);
      }
      temporary_ = temporary;
    }
  }
  if (const int error = descriptor_.Close(); error != 0) return FileError(error, "write", path_);
  if (!target_.empty() && std::rename(temporary_.c_str(), target_.c_str()) != 0) {
    return FileError(errno, "write", path_);
  }
  temporary_.clear();
  return absl::OkStatus();
}

absl::Status WriteWholeFile(const std::string& path, std::string_view bytes) {
  ASSIGN_OR_RETURN(const auto file, OutputFile::Create(path, bytes.size()));
  RETURN_IF_ERROR(file->Write(bytes));
  return file->Commit();
}

absl::Status CheckFreeSpace(const std::string& folder, uint64_t bytes) {
  struct statvfs disk = {};
  // Where a file system states no size, the writes themselves will tell.
  if (statvfs(folder.c_str(), &disk) != 0 || disk.f_blocks == 0) return absl::OkStatus();
  const uint64_t free_bytes = static_cast<uint64_t>(disk.f_bavail) * disk.f_frsize;
  if (bytes <= free_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("not enough disk space in ", folder, ": ", HumanBytes(bytes), " are needed and ",
                   HumanBytes(free_bytes), " are free; free some space or choose another disk"));
}

}  // namespace tandem
