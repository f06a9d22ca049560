#include "models/checkpoint.h"

#include <sys/stat.h>

#include <filesystem>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/formats/gguf_reader.h"
#include "models/formats/hf_config.h"
#include "models/formats/hf_pooling.h"
#include "models/formats/hf_shapes.h"
#include "models/formats/hf_tensors.h"
#include "models/formats/hf_tokenizer.h"
#include "models/formats/hub/hub.h"
#include "models/formats/messages.h"
#include "models/formats/mtp_block.h"
#include "models/formats/safetensors.h"
#include "models/quoted.h"
#include "models/text/text_file.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

// The last part of the folder's path, or for a snapshot in the download cache the repository's name.
std::string NameOf(const std::string& folder) {
  std::error_code ignored;
  const fs::path path = fs::canonical(folder, ignored);
  if (path.parent_path().filename() != "snapshots") return path.filename();
  const std::string repository = path.parent_path().parent_path().filename();
  const size_t dashes = repository.rfind("--");
  return dashes == std::string::npos ? path.filename().string() : repository.substr(dashes + 2);
}

absl::Status CheckNotALinkToNothing(const fs::path& path) {
  std::error_code error;
  if (fs::exists(path, error) || error) return absl::OkStatus();
  const fs::path target = fs::read_symlink(path, error);
  if (error) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat(path.string(), " is a link to ", Quoted(target.string()),
                                          ", which is missing; restore that, or copy with 'cp -L'"));
}

// A likelier cause of a reader's failure, or else that failure.
absl::Status ExplainFailure(const std::string& path, const absl::Status& failure) {
  for (const char* file : {"config.json", kSafetensorsFile, kSafetensorsIndex, "tokenizer.json"}) {
    RETURN_IF_ERROR(CheckNotALinkToNothing(fs::path(path) / file));
  }
  // Some publishers cut a large file into NAME.part1of2 and so on, which are no shards.
  const size_t suffix = path.rfind(".gguf.part");
  if (suffix == std::string::npos || !absl::StrContains(path.substr(suffix), "of")) return failure;
  const std::string whole = path.substr(0, suffix) + ".gguf";
  return absl::FailedPreconditionError(absl::StrCat(
      path, " is one piece of a file; join all in order, as with: cat '", whole, "'.part* > '", whole, "'"));
}

absl::Status ExplainFolderWithoutConfig(const std::string& folder) {
  std::set<std::string> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    files.insert(entry->path().filename());
  }
  if (files.count("adapter_config.json") != 0) {
    return absl::FailedPreconditionError(folder + " is a LoRA adapter; merge it into its base model first");
  }
  std::string remedy = "give a Hugging Face model's folder or a GGUF file";
  if (files.count("snapshots") != 0)
    remedy = "give one of the folders in " + (fs::path(folder) / "snapshots").string();
  for (const std::string& file : files) {
    if (absl::EndsWithIgnoreCase(file, ".gguf") && !absl::StrContains(file, "mmproj")) {
      remedy = "give a GGUF file itself, such as " + (fs::path(folder) / file).string();
      break;
    }
  }
  return absl::NotFoundError(absl::StrCat(folder, " is a folder without a readable config.json; ", remedy));
}

std::vector<FileStamp> SafetensorsIn(const std::string& folder) {
  std::vector<FileStamp> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (entry->path().extension() == ".safetensors") files.push_back(FileStamp::Of(entry->path()));
  }
  return files;
}

absl::StatusOr<Checkpoint> ReadHfFolder(const std::string& folder) {
  if (std::error_code ignored; !fs::exists(folder + "/config.json", ignored))
    return ExplainFolderWithoutConfig(folder);
  ASSIGN_OR_RETURN(HfConfig config, ReadHfConfig(folder));
  RETURN_IF_ERROR(ReadHfPooling(folder, config));
  Checkpoint checkpoint;
  checkpoint.files = SafetensorsIn(folder);
  ASSIGN_OR_RETURN(checkpoint.tensors, ReadHfTensors(folder, config));
  checkpoint.metadata = std::move(config.metadata);
  DeclareMtpBlock(checkpoint);
  checkpoint.metadata.Set("general.name", NameOf(folder));
  RETURN_IF_ERROR(ReadHfTokenizer(folder, checkpoint.Find("token_embd.weight")->rows, checkpoint.metadata));
  return checkpoint;
}

absl::StatusOr<Checkpoint> ReadFileOrFolder(const std::string& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return ReadHfFolder(path);
  ASSIGN_OR_RETURN(Checkpoint checkpoint, ReadGguf(path));
  AddMtpFile(path, checkpoint);
  return checkpoint;
}

absl::StatusOr<Checkpoint> OpenCached(const std::string& path) {
  absl::StatusOr<Checkpoint> checkpoint = ReadFileOrFolder(path);
  if (!absl::IsDataLoss(checkpoint.status())) return checkpoint;
  // The hub is not asked about a cached model, so running the command again would change nothing.
  return absl::DataLossError(absl::StrCat(checkpoint.status().message(), ", after deleting ",
                                          path.substr(0, path.rfind("/snapshots/"))));
}

absl::StatusOr<Checkpoint> ReadRemoteConfig(const RemoteFile& file, bool any_type) {
  if (file.bytes > kMaxTextFileBytes)
    return Damaged(file.name, "is larger than the limit of " + HumanBytes(kMaxTextFileBytes));
  std::string bytes;
  RETURN_IF_ERROR(file.extend(file.bytes, bytes));
  const absl::StatusOr<std::string> text = NormalizeText(bytes);
  if (!text.ok()) return Damaged(file.name, "is not text");
  ASSIGN_OR_RETURN(const JsonView root, JsonView::Parse(*text, file.name));
  return ShapesOfHfConfig(root, file.name, any_type);
}

}  // namespace

FileStamp FileStamp::Of(const std::string& path) {
  struct stat info = {};
  if (stat(path.c_str(), &info) != 0) return {path};
  return {path, info.st_dev, info.st_ino, info.st_size,
          info.st_mtim.tv_sec * 1000000000 + info.st_mtim.tv_nsec};
}

absl::Status Checkpoint::CheckUnchanged() const {
  for (const FileStamp& then : files) {
    // A file that was deleted, or had another moved over it, is still mapped as it was.
    const FileStamp now = FileStamp::Of(then.path);
    if (now.device != then.device || now.inode != then.inode) continue;
    if (now.bytes == then.bytes && now.modified_ns == then.modified_ns) continue;
    return absl::DataLossError(then.path + " changed while it was being read; try again once it is complete");
  }
  return absl::OkStatus();
}

const Tensor* Checkpoint::Find(std::string_view name) const {
  for (const Tensor& tensor : tensors) {
    if (tensor.name == name) return &tensor;
  }
  return nullptr;
}

absl::StatusOr<Checkpoint> OpenCheckpoint(const std::string& model, const Progress& progress) {
  if (absl::StartsWithIgnoreCase(model, "hf:")) {
    ASSIGN_OR_RETURN(const std::string path, FetchFromHub(model.substr(3), progress));
    return OpenCached(path);
  }
  std::error_code ignored;
  if (!fs::exists(model, ignored) && !ignored) {
    RETURN_IF_ERROR(CheckNotALinkToNothing(model));
    return absl::NotFoundError(absl::StrCat("there is no file or folder '", model,
                                            "'; check the path, or write hf:OWNER/NAME to download a model"));
  }
  absl::StatusOr<Checkpoint> checkpoint = ReadFileOrFolder(model);
  if (!checkpoint.ok()) return ExplainFailure(model, checkpoint.status());
  return checkpoint;
}

absl::StatusOr<Checkpoint> OpenShapes(const std::string& model, bool any_type) {
  if (absl::StartsWithIgnoreCase(model, "hf:")) {
    ASSIGN_OR_RETURN(const HubModel found, LocateOnHub(model.substr(3)));
    if (found.config) return ReadRemoteConfig(*found.config, any_type);
    ASSIGN_OR_RETURN(Checkpoint shapes,
                     found.cached.empty() ? ReadGgufShapes(found.gguf) : OpenCached(found.cached));
    if (found.mtp) AddRemoteMtpFile(*found.mtp, shapes);
    return shapes;
  }
  std::error_code ignored;
  const bool bare_folder = fs::is_directory(model, ignored) && SafetensorsIn(model).empty();
  const std::string path = bare_folder ? (fs::path(model) / "config.json").string() : model;
  if (!absl::EndsWithIgnoreCase(path, ".json") || !fs::is_regular_file(path, ignored))
    return OpenCheckpoint(model);
  ASSIGN_OR_RETURN(const JsonView root, JsonView::Read(path));
  return ShapesOfHfConfig(root, path, any_type);
}

}  // namespace tandem
