#include "models/formats/hub/cache.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "kernels/base/status.h"
#include "models/formats/mapped_file.h"
#include "models/formats/messages.h"
#include "models/formats/output_file.h"
#include "models/text/text_file.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

std::optional<uint64_t> SizeOf(const fs::path& path) {
  std::error_code error;
  const uint64_t bytes = fs::file_size(path, error);
  return error ? std::nullopt : std::optional(bytes);
}

absl::Status MakeFolder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (!error) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("cannot create ", path.string(), ": ", error.message(),
                                                    "; set HF_HOME to a folder that you can write to"));
}

absl::StatusOr<bool> HasHash(const std::string& path, const std::string& hash) {
  ASSIGN_OR_RETURN(const auto file, MappedFile::Open(path));
  const std::string_view bytes = file->bytes();
  const bool git = hash.size() == 40;
  const std::string prefix = git ? absl::StrCat("blob ", bytes.size()) + '\0' : "";
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest = {};
  if (context == nullptr || EVP_DigestInit_ex(context.get(), git ? EVP_sha1() : EVP_sha256(), nullptr) != 1 ||
      EVP_DigestUpdate(context.get(), prefix.data(), prefix.size()) != 1 ||
      EVP_DigestUpdate(context.get(), bytes.data(), bytes.size()) != 1 ||
      EVP_DigestFinal_ex(context.get(), digest.data(), nullptr) != 1) {
    return absl::InternalError("OpenSSL cannot hash " + path);
  }
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), hash.size() / 2}) == hash;
}

}  // namespace

HubCache::HubCache(const HubSettings& settings, const std::string& repository)
    : folder_(fs::path(settings.cache) / ("models--" + absl::StrReplaceAll(repository, {{"/", "--"}}))),
      locks_(fs::path(settings.cache) / ".locks" / folder_.filename()),
      stall_s_(settings.stall_s) {}

std::vector<std::string> HubCache::Commits() const {
  const std::string main = ReadFileBytes(folder_ / "refs" / "main").value_or("").substr(0, 40);
  std::vector<std::string> commits;
  std::error_code error;
  for (fs::directory_iterator entry(folder_ / "snapshots", error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string commit = entry->path().filename();
    commits.insert(commit == main ? commits.begin() : commits.end(), commit);
  }
  return commits;
}

absl::StatusOr<Listing> HubCache::SavedListing(const std::string& commit) const {
  const std::string path = folder_ / ".tandem" / (commit + ".json");
  ASSIGN_OR_RETURN(const std::string page, ReadFileBytes(path));
  Listing listing = {commit, {}};
  RETURN_IF_ERROR(listing.AddPage(page, path));
  return listing;
}

Listing HubCache::PresentFiles(const std::string& commit) const {
  Listing listing = {commit, {}};
  const fs::path snapshot = SnapshotFolder(commit);
  std::error_code error;
  for (fs::recursive_directory_iterator entry(snapshot, error), end; !error && entry != end;
       entry.increment(error)) {
    if (const auto bytes = SizeOf(entry->path()))
      listing.files.push_back({entry->path().lexically_relative(snapshot), *bytes, ""});
  }
  return listing;
}

bool HubCache::Holds(const std::string& commit, const HubFile& file) const {
  return SizeOf(fs::path(SnapshotFolder(commit)) / file.path) == file.bytes;
}

absl::Status HubCache::Fetch(const HubClient& client, const std::string& commit,
                             const std::vector<HubFile>& files, const Progress& progress) const {
  std::vector<HubFile> missing;
  uint64_t total_bytes = 0;
  uint64_t needed_bytes = 0;
  for (const HubFile& file : files) {
    if (Holds(commit, file)) continue;
    if (file.hash.empty()) return client.Gated();
    missing.push_back(file);
    total_bytes += file.bytes;
    if (SizeOf(Blob(file)) != file.bytes)
      needed_bytes += file.bytes - std::min(file.bytes, SizeOf(Part(file)).value_or(0));
  }
  if (missing.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(MakeFolder(folder_ / "blobs"));
  RETURN_IF_ERROR(MakeFolder(locks_));
  if (const absl::Status space = CheckFreeSpace(folder_ / "blobs", needed_bytes); !space.ok()) {
    return {space.code(), absl::StrCat(space.message(), " with HF_HOME")};
  }

  uint64_t done_bytes = 0;
  for (const HubFile& file : missing) {
    const auto report = [&](uint64_t held_bytes) {
      if (progress) progress("Downloading", done_bytes + std::min(held_bytes, file.bytes), total_bytes);
    };
    ASSIGN_OR_RETURN(const Descriptor lock, Lock(file, report));
    if (SizeOf(Blob(file)) != file.bytes) RETURN_IF_ERROR(FetchBlob(client, commit, file, report));
    RETURN_IF_ERROR(Link(commit, file));
    report(file.bytes);
    done_bytes += file.bytes;
  }
  return absl::OkStatus();
}

absl::Status HubCache::Record(const Listing& listing) const {
  RETURN_IF_ERROR(MakeFolder(folder_ / ".tandem"));
  RETURN_IF_ERROR(MakeFolder(folder_ / "refs"));
  RETURN_IF_ERROR(WriteWholeFile(folder_ / ".tandem" / (listing.commit + ".json"), listing.ToPage()));
  return WriteWholeFile(folder_ / "refs" / "main", listing.commit);
}

// Waits for another process for as long as its download grows, and then for the time that its hash takes.
absl::StatusOr<Descriptor> HubCache::Lock(const HubFile& file,
                                          const std::function<void(uint64_t)>& report) const {
  constexpr uint64_t kSlowHashBytesPerSecond = 50 << 20;
  const std::string path = locks_ / (file.hash + ".lock");
  Descriptor lock(open(path.c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0666));
  if (!lock.valid()) return FileError(errno, "write", path);
  const absl::Duration patience =
      absl::Seconds(2 * stall_s_) + absl::Seconds(file.bytes / kSlowHashBytesPerSecond);
  absl::Time deadline = absl::Now() + patience;
  for (uint64_t seen_bytes = 0; flock(lock.get(), LOCK_EX | LOCK_NB) != 0;
       absl::SleepFor(absl::Milliseconds(100))) {
    if (errno != EWOULDBLOCK) return FileError(errno, "lock", path);
    if (const uint64_t bytes = SizeOf(Part(file)).value_or(0); bytes > seen_bytes) {
      seen_bytes = bytes;
      deadline = absl::Now() + patience;
      report(bytes);
    } else if (absl::Now() > deadline) {
      return absl::DeadlineExceededError(absl::StrCat("another process is downloading ", file.path,
                                                      " and holds ", path,
                                                      "; wait for it or end it, then run the command again"));
    }
  }
  return lock;
}

absl::Status HubCache::FetchBlob(const HubClient& client, const std::string& commit, const HubFile& file,
                                 const std::function<void(uint64_t)>& report) const {
  const std::string path = Part(file);
  // The second try starts afresh, in case the first resumed a damaged part.
  for (int tries = 0; tries < 2; ++tries) {
    const Descriptor part(open(path.c_str(), O_CREAT | O_WRONLY | O_APPEND | O_CLOEXEC, 0666));
    if (!part.valid()) return FileError(errno, "write", path);
    RETURN_IF_ERROR(client.Download(commit, file, part, path, report));
    ASSIGN_OR_RETURN(const bool intact, HasHash(path, file.hash));
    if (intact) {
      const bool kept = fdatasync(part.get()) == 0 && std::rename(path.c_str(), Blob(file).c_str()) == 0;
      return kept ? absl::OkStatus() : FileError(errno, "write", Blob(file));
    }
    unlink(path.c_str());
  }
  return absl::DataLossError(
      absl::StrCat(file.path,
                   " arrived twice with a hash other than the hub states, and was discarded; "
                   "check HF_ENDPOINT and the proxy settings"));
}

absl::Status HubCache::Link(const std::string& commit, const HubFile& file) const {
  if (Holds(commit, file)) return absl::OkStatus();
  const fs::path link = fs::path(SnapshotFolder(commit)) / file.path;
  RETURN_IF_ERROR(MakeFolder(link.parent_path()));
  unlink(link.c_str());
  if (symlink(Blob(file).lexically_relative(link.parent_path()).c_str(), link.c_str()) == 0)
    return absl::OkStatus();
  // On a file system without links, the snapshot holds the data itself.
  if (errno == EPERM && std::rename(Blob(file).c_str(), link.c_str()) == 0) return absl::OkStatus();
  return FileError(errno, "write", link);
}

}  // namespace tandem
