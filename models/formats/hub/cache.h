#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/base/progress.h"
#include "models/formats/descriptor.h"
#include "models/formats/hub/client.h"
#include "models/formats/hub/listing.h"
#include "models/formats/hub/settings.h"

namespace tandem {

// One repository in the cache that all Hugging Face clients share:
//
//   models--OWNER--NAME/blobs/HASH              the data; HASH.incomplete while it arrives
//                       snapshots/COMMIT/PATH   a link to the blob
//                       refs/main               the latest COMMIT
//                       .tandem/COMMIT.json     the file list, so that choices are the same offline
//   .locks/models--OWNER--NAME/HASH.lock        held by whoever is writing the blob
class HubCache {
 public:
  HubCache(const HubSettings& settings, const std::string& repository);

  std::string SnapshotFolder(const std::string& commit) const { return folder_ / "snapshots" / commit; }

  // The commits that have a snapshot, the main branch's first.
  std::vector<std::string> Commits() const;

  // The hub's own list for a snapshot, if tandem saved it.
  absl::StatusOr<Listing> SavedListing(const std::string& commit) const;

  // The files that a snapshot holds, without hashes.
  Listing PresentFiles(const std::string& commit) const;

  bool Holds(const std::string& commit, const HubFile& file) const;

  // Downloads those of `files` that the snapshot lacks, and checks their sizes and hashes.
  absl::Status Fetch(const HubClient& client, const std::string& commit, const std::vector<HubFile>& files,
                     const Progress& progress) const;

  // Makes `listing` the main branch's.
  absl::Status Record(const Listing& listing) const;

 private:
  std::filesystem::path Blob(const HubFile& file) const { return folder_ / "blobs" / file.hash; }
  std::string Part(const HubFile& file) const { return Blob(file).string() + ".incomplete"; }

  absl::StatusOr<Descriptor> Lock(const HubFile& file, const std::function<void(uint64_t)>& report) const;
  absl::Status FetchBlob(const HubClient& client, const std::string& commit, const HubFile& file,
                         const std::function<void(uint64_t)>& report) const;
  absl::Status Link(const std::string& commit, const HubFile& file) const;

  std::filesystem::path folder_;
  std::filesystem::path locks_;
  int stall_s_;
};

}  // namespace tandem
