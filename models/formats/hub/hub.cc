#include "models/formats/hub/hub.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <filesystem>
#include <iterator>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/formats/gguf_reader.h"
#include "models/formats/hf_config.h"
#include "models/formats/hub/cache.h"
#include "models/formats/messages.h"
#include "models/formats/mtp_block.h"
#include "models/formats/safetensors.h"

namespace tandem {
namespace {

struct Reference {
  std::string repository;
  std::string quant;
};

bool IsName(const std::string& name) {
  const auto allowed = [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.'; };
  return !name.empty() && name.size() <= 96 && name.front() != '.' && !absl::StrContains(name, "--") &&
         std::all_of(name.begin(), name.end(), allowed);
}

absl::StatusOr<Reference> ParseReference(const std::string& text) {
  const size_t colon = text.find(':');
  Reference reference = {text.substr(0, colon), colon == std::string::npos ? "" : text.substr(colon + 1)};
  const size_t slash = reference.repository.find('/');
  if (slash == std::string::npos || !IsName(reference.repository.substr(0, slash)) ||
      !IsName(reference.repository.substr(slash + 1)) || text.back() == ':') {
    return absl::InvalidArgumentError(Quoted("hf:" + text) +
                                      " is not of the form hf:OWNER/NAME or hf:OWNER/NAME:QUANT");
  }
  return reference;
}

bool IsNamedTemplate(const HubFile& file) {
  const std::filesystem::path path = file.path;
  return path.parent_path() == "additional_chat_templates" && path.extension() == ".jinja";
}

bool MeansGguf(const Reference& reference, const Listing& listing) {
  return !reference.quant.empty() || listing.Find("config.json") == nullptr ||
         (listing.Find(kSafetensorsFile) == nullptr && listing.Find(kSafetensorsIndex) == nullptr);
}

// Puts files into the snapshot, or fails.
using Obtain = std::function<absl::Status(const std::vector<HubFile>&)>;

// Obtains the model's files among those listed, and returns the path to open.
absl::StatusOr<std::string> Assemble(const Reference& reference, const Listing& listing,
                                     const std::string& snapshot, const Obtain& obtain) {
  if (MeansGguf(reference, listing)) {
    ASSIGN_OR_RETURN(const std::vector<HubFile> shards,
                     ChooseGguf(listing, reference.repository, reference.quant));
    RETURN_IF_ERROR(obtain(shards));
    return absl::StrCat(snapshot, "/", shards.front().path);
  }

  const bool whole = listing.Find(kSafetensorsFile) != nullptr;
  std::vector<HubFile> settings;
  for (const char* name : kHfSettingsFiles) {
    if (const HubFile* file = listing.Find(name)) settings.push_back(*file);
  }
  std::copy_if(listing.files.begin(), listing.files.end(), std::back_inserter(settings), IsNamedTemplate);
  if (!whole) settings.push_back(*listing.Find(kSafetensorsIndex));
  RETURN_IF_ERROR(obtain(settings));
  RETURN_IF_ERROR(ReadHfConfig(snapshot).status());  // Before gigabytes are spent on a model that cannot run.

  std::set<std::string> names = {kSafetensorsFile};
  if (!whole) {
    ASSIGN_OR_RETURN(names, ListSafetensorsShards(snapshot));
  }
  names.insert("tokenizer.json");
  std::vector<HubFile> required;
  for (const std::string& name : names) {
    const HubFile* file = listing.Find(name);
    if (file == nullptr) {
      return absl::NotFoundError(absl::StrCat(reference.repository, " lacks the file ", Quoted(name),
                                              "; choose another repository"));
    }
    required.push_back(*file);
  }
  RETURN_IF_ERROR(obtain(required));
  return snapshot;
}

// Null if the repository has none for the GGUF file `model`.
const HubFile* FindMtpFile(const std::string& model, const Listing& listing) {
  std::vector<std::string> paths;
  paths.reserve(listing.files.size());
  for (const HubFile& file : listing.files) paths.push_back(file.path);
  return listing.Find(ChooseMtpFile(model, paths));
}

// The MTP file that the cached `model` could use, and that the cache lacks. Null if there is none.
const HubFile* MissingMtpFile(const std::string& model, const Listing& listing, const HubCache& cache) {
  const std::string snapshot = cache.SnapshotFolder(listing.commit);
  if (model == snapshot) return nullptr;
  const HubFile* file = FindMtpFile(model.substr(snapshot.size() + 1), listing);
  if (file == nullptr || cache.Holds(listing.commit, *file)) return nullptr;
  const absl::StatusOr<Checkpoint> checkpoint = ReadGguf(model);
  return checkpoint.ok() && CanTakeMtpBlock(checkpoint->metadata) ? file : nullptr;
}

struct Cached {
  std::string path;
  Listing listing;
};

// With `listed`, only snapshots whose full file list is known count. Without, so do those that another
// client left, which may lack files that would have changed the choice, and those without their named
// templates.
std::optional<Cached> FindCached(const Reference& reference, const HubCache& cache, bool listed) {
  for (const std::string& commit : cache.Commits()) {
    const Obtain check = [&](const std::vector<HubFile>& files) {
      for (const HubFile& file : files) {
        if (cache.Holds(commit, file)) continue;
        if (listed || !IsNamedTemplate(file)) return absl::NotFoundError("not cached");
        spdlog::warn("the cache lacks the chat template {}; a run that reaches the hub fetches it",
                     Quoted(file.path));
      }
      return absl::OkStatus();
    };
    absl::StatusOr<Listing> listing = cache.SavedListing(commit);
    if (!listing.ok() && !listed) listing = cache.PresentFiles(commit);
    if (!listing.ok()) continue;
    if (auto path = Assemble(reference, *listing, cache.SnapshotFolder(commit), check); path.ok())
      return Cached{*path, *listing};
  }
  return std::nullopt;
}

// A reference, its model's path if the cache has it, and the list of files.
struct Lookup {
  Reference model;
  HubSettings settings;
  std::string cached;
  Listing listing;
  bool may_download = true;
};

absl::StatusOr<Lookup> LookUp(const std::string& reference) {
  ASSIGN_OR_RETURN(const Reference model, ParseReference(reference));
  ASSIGN_OR_RETURN(const HubSettings settings, HubSettings::FromEnvironment());
  const HubCache cache(settings, model.repository);
  if (const auto cached = FindCached(model, cache, /*listed=*/!settings.offline))
    return Lookup{model, settings, cached->path, cached->listing, /*may_download=*/!settings.offline};
  if (settings.offline) {
    return absl::NotFoundError(absl::StrCat("hf:", reference, " is not in the cache at ", settings.cache,
                                            ", and HF_HUB_OFFLINE forbids downloads; unset it for one run"));
  }

  const absl::StatusOr<Listing> listing = HubClient(settings, model.repository).List();
  if (listing.ok()) return Lookup{model, settings, "", *listing};
  const std::optional<Cached> cached = FindCached(model, cache, /*listed=*/false);
  if (!cached) return listing.status();
  spdlog::warn("using the cached {}, because the hub did not list its files: {}", cached->path,
               std::string{listing.status().message()});
  return Lookup{model, settings, cached->path, cached->listing, /*may_download=*/false};
}

// The model runs without it too.
void ObtainMtpFile(const std::string& model, const Lookup& found, const HubCache& cache,
                   const Obtain& obtain) {
  const HubFile* file = MissingMtpFile(model, found.listing, cache);
  if (file == nullptr) return;
  if (!found.may_download) {
    spdlog::warn("the cache lacks the MTP file {}; a run that reaches the hub fetches it",
                 Quoted(file->path));
  } else if (const absl::Status status = obtain({*file}); !status.ok()) {
    spdlog::warn("the model's MTP file is left out, and each run tries again unless HF_HUB_OFFLINE=1: {}",
                 std::string{status.message()});
  }
}

}  // namespace

absl::StatusOr<std::string> FetchFromHub(const std::string& reference, const Progress& progress) {
  ASSIGN_OR_RETURN(const Lookup found, LookUp(reference));
  const HubCache cache(found.settings, found.model.repository);
  const HubClient client(found.settings, found.model.repository);
  const Listing& listing = found.listing;
  const Obtain fetch = [&](const std::vector<HubFile>& files) {
    return cache.Fetch(client, listing.commit, files, progress);
  };
  if (!found.cached.empty()) {
    ObtainMtpFile(found.cached, found, cache, fetch);
    return found.cached;
  }
  ASSIGN_OR_RETURN(std::string path,
                   Assemble(found.model, listing, cache.SnapshotFolder(listing.commit), fetch));
  ObtainMtpFile(path, found, cache, fetch);
  // A cache that another user filled may be read-only, and serves all the same.
  if (const absl::Status recorded = cache.Record(listing); !recorded.ok()) {
    spdlog::warn("the next run will ask the hub again: {}", std::string{recorded.message()});
  }
  return path;
}

absl::StatusOr<HubModel> LocateOnHub(const std::string& reference) {
  ASSIGN_OR_RETURN(const Lookup found, LookUp(reference));
  HubModel model;
  model.cached = found.cached;
  const std::string& repository = found.model.repository;
  const auto remote = [&](const HubFile& file) {
    return RemoteFile{
        absl::StrCat(Quoted(file.path), " of hf:", repository), file.bytes,
        [client = HubClient(found.settings, repository), commit = found.listing.commit, file](
            uint64_t end, std::string& start) { return client.ReadUpTo(commit, file, end, start); }};
  };
  const HubFile* mtp = nullptr;
  if (!found.cached.empty()) {
    if (found.may_download)
      mtp = MissingMtpFile(found.cached, found.listing, HubCache(found.settings, repository));
  } else if (MeansGguf(found.model, found.listing)) {
    ASSIGN_OR_RETURN(const std::vector<HubFile> shards,
                     ChooseGguf(found.listing, repository, found.model.quant));
    std::transform(shards.begin(), shards.end(), std::back_inserter(model.gguf), remote);
    mtp = FindMtpFile(shards.front().path, found.listing);
  } else {
    model.config = remote(*found.listing.Find("config.json"));
  }
  if (mtp != nullptr) model.mtp = remote(*mtp);
  return model;
}

}  // namespace tandem
