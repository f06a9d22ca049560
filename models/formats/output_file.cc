#include "models/formats/output_file.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <cstdio>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kernels/base/status.h"
#include "models/formats/messages.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kNewFileMode = 0666;  // Less the umask.
constexpr absl::Duration kLongestWaitForReader = absl::Seconds(30);

std::string FolderOf(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

// The N of /proc/self/fd/N, however that is spelled, or -1.
int DescriptorNamedBy(const fs::path& path) {
  std::error_code ignored;
  int fd = -1;
  const bool named = absl::SimpleAtoi(path.filename().string(), &fd) &&
                     fs::equivalent(FolderOf(path), "/proc/self/fd", ignored);
  return named ? fd : -1;
}

// Where a write to `path` would land, even through a link to a file that does not exist yet.
fs::path FollowLinks(fs::path path) {
  constexpr int kMostLinks = 40;
  for (int i = 0; i < kMostLinks && DescriptorNamedBy(path) < 0; ++i) {
    std::error_code not_a_link;
    const fs::path next = fs::read_symlink(path, not_a_link);
    if (not_a_link) break;
    path = path.parent_path() / next;
  }
  return path;
}

// A copy keeps the place in the file, and appends if the shell's >> asked for it.
absl::StatusOr<Descriptor> CopyDescriptor(int fd, const std::string& path) {
  Descriptor copy(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  if (!copy.valid() || (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDONLY) return FileError(EBADF, "write", path);
  return copy;
}

absl::StatusOr<Descriptor> OpenInPlace(const std::string& path, bool is_pipe) {
  const absl::Time deadline = absl::Now() + kLongestWaitForReader;
  for (int tries = 0; absl::Now() < deadline; ++tries) {
    Descriptor file(open(path.c_str(), O_WRONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK));
    if (file.valid()) return file;
    if (errno != ENXIO || !is_pipe) return FileError(errno, "write", path);
    if (tries == 10) spdlog::info("waiting for a reader of the pipe {}", path);
    absl::SleepFor(absl::Milliseconds(100));
  }
  return absl::DeadlineExceededError(absl::StrCat("nothing opened the pipe ", path, " for reading within ",
                                                  absl::FormatDuration(kLongestWaitForReader),
                                                  "; start its reader first"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const std::string& path,
                                                               uint64_t expected_bytes) {
  std::unique_ptr<OutputFile> file(new OutputFile(path));
  const fs::path target = FollowLinks(path);
  if (const int fd = DescriptorNamedBy(target); fd >= 0) {
    ASSIGN_OR_RETURN(file->descriptor_, CopyDescriptor(fd, path));
    return file;
  }
  struct stat old = {};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (!exists && (errno != ENOENT || path.empty())) return FileError(errno, "write", path);
  if (exists && !S_ISREG(old.st_mode)) {
    ASSIGN_OR_RETURN(file->descriptor_, OpenInPlace(path, S_ISFIFO(old.st_mode)));
    return file;
  }
  if (exists && access(path.c_str(), W_OK) != 0) return FileError(errno, "write", path);

  file->target_ = target;
  const std::string folder = FolderOf(file->target_);
  // A file without a name vanishes however the process ends. Naming it later takes /proc.
  int fd = -1;
  if (access("/proc/self/fd", X_OK) == 0)
    fd = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kNewFileMode);
  if (fd < 0) {
    fd = open(file->temporary_.emplace(folder).path(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kNewFileMode);
    if (fd < 0) return FileError(errno, "write", path);
  }
  file->descriptor_ = Descriptor(fd);
  if (exists) fchmod(fd, old.st_mode & 0777);  // Some file systems have no modes.
  RETURN_IF_ERROR(CheckFreeSpace(folder, expected_bytes));
  return file;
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
    if (!temporary_) {
      const std::string unnamed = absl::StrCat("/proc/self/fd/", descriptor_.get());
      const char* name = temporary_.emplace(FolderOf(target_)).path();
      if (linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, name, AT_SYMLINK_FOLLOW) != 0)
        return FileError(errno, "write", path_);
    }
  }
  if (const int error = descriptor_.Close(); error != 0) return FileError(error, "write", path_);
  if (!target_.empty() && std::rename(temporary_->path(), target_.c_str()) != 0) {
    return FileError(errno, "write", path_);
  }
  temporary_.reset();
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
