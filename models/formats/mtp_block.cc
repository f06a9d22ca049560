#include "models/formats/mtp_block.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <regex>
#include <set>
#include <tuple>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "models/families/family.h"
#include "models/formats/gguf_reader.h"
#include "models/formats/shard_name.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

std::string KeyOf(const Metadata& metadata, const char* setting) {
  return absl::StrCat(metadata.String("general.architecture").value_or(""), ".", setting);
}

// What a file's or a folder's name says, as in NAME-UD-Q4_K_M.
struct TypedName {
  std::string rest;
  int bits = 0;         // Of a weight, roughly. 0 if no type is named.
  bool unread = false;  // It is a type that tandem does not read.
};

TypedName SplitType(const std::string& name) {
  static const auto* const kType =
      new std::regex(R"((?:-UD)?[-.](?:([IT]?Q)(\d)\w*|B?F(\d\d)|MXFP(4)\w*)$)", std::regex::icase);
  std::smatch match;
  if (!std::regex_search(name, match, *kType)) return {name};
  const int bits = std::stoi(match.str(2) + match.str(3) + match.str(4));
  return {match.prefix(), bits, bits < (match.length(1) == 2 ? 3 : 2)};
}

// Where a model's MTP file may be, the nearer first.
std::vector<fs::path> FoldersOf(const fs::path& model) {
  fs::path own = model.parent_path();
  while (own.filename() == ".") own = own.parent_path();
  if (SplitType("-" + own.filename().string()).bits == 0) return {own};
  return {own, own.parent_path()};
}

void TakeBlock(const std::string& name, const absl::StatusOr<Checkpoint>& side, Checkpoint& model) {
  if (!side.ok())
    return spdlog::warn("the model's MTP file is left out: {}", std::string{side.status().message()});
  const int64_t layers = model.metadata.Int(KeyOf(model.metadata, "block_count")).value_or(0);
  const std::string prefix = absl::StrCat("blk.", layers, ".");
  const auto is_of_block = [&](const Tensor& tensor) { return absl::StartsWith(tensor.name, prefix); };
  if (side->Find(MtpTensorName(layers)) == nullptr ||
      KeyOf(side->metadata, "") != KeyOf(model.metadata, "") ||
      std::any_of(model.tensors.begin(), model.tensors.end(), is_of_block))
    return spdlog::warn("{} is left out: it has no MTP block for this model, in types that tandem reads",
                        name);
  std::copy_if(side->tensors.begin(), side->tensors.end(), std::back_inserter(model.tensors), is_of_block);
  model.files.insert(model.files.end(), side->files.begin(), side->files.end());
  DeclareMtpBlock(model);
}

}  // namespace

std::string MtpTensorName(int64_t layer) { return absl::StrCat("blk.", layer, ".nextn.eh_proj.weight"); }

bool CanTakeMtpBlock(const Metadata& metadata) {
  const Family* family = FindArchitecture(metadata).family;
  return family != nullptr && family->has_mtp &&
         metadata.Int(KeyOf(metadata, "nextn_predict_layers"), 0).value_or(1) == 0;
}

void DeclareMtpBlock(Checkpoint& model) {
  Metadata& metadata = model.metadata;
  const int64_t layers = metadata.Int(KeyOf(metadata, "block_count")).value_or(0);
  if (model.Find(MtpTensorName(layers)) == nullptr) return;
  metadata.Set(KeyOf(metadata, "block_count"), layers + 1);
  metadata.Set(KeyOf(metadata, "nextn_predict_layers"), int64_t{1});
  metadata.Erase(
      KeyOf(metadata, "attention.recurrent_layers"));  // It is one short, and the interval says the same.
}

void AddMtpShapes(Checkpoint& model, int64_t layers, int64_t like, int64_t width, DType type) {
  const std::string from = absl::StrCat("blk.", like, ".");
  const std::string to = absl::StrCat("blk.", layers, ".");
  for (Tensor tensor : std::vector<Tensor>(model.tensors)) {
    if (!absl::StartsWith(tensor.name, from)) continue;
    tensor.name.replace(0, from.size(), to);
    model.tensors.push_back(std::move(tensor));
  }
  model.tensors.push_back({MtpTensorName(layers), type, 1, width, 2 * width, {}});
  for (const char* norm : {"enorm", "hnorm", "shared_head_norm"})
    model.tensors.push_back({absl::StrCat(to, "nextn.", norm, ".weight"), DType::kF32, 1, 1, width, {}});
  DeclareMtpBlock(model);
}

std::string ChooseMtpFile(const std::string& model, const std::vector<std::string>& paths) {
  const std::optional<ShardName> shard = ShardName::Parse(model);
  const std::string stem =
      "mtp-" + (shard ? fs::path(shard->stem).filename() : fs::path(model).stem()).string();
  const TypedName own = SplitType(stem);
  const int wanted_bits = own.bits > 0 ? own.bits : 8;  // A finer block would only be slower.
  const std::vector<fs::path> folders = FoldersOf(model);
  std::set<std::tuple<bool, bool, int, int, bool, std::string>> ranked;
  for (const fs::path path : paths) {
    const auto folder = std::find(folders.begin(), folders.end(), path.parent_path());
    if (folder == folders.end() || path.extension() != ".gguf") continue;
    const TypedName other = SplitType(path.stem());
    const int bits = other.bits > 0 ? other.bits : 16;
    if (other.rest != own.rest) continue;
    ranked.emplace(path.stem() != stem, other.unread, std::abs(bits - wanted_bits), -bits,
                   folder != folders.begin(), path);
  }
  return ranked.empty() ? "" : std::get<std::string>(*ranked.begin());
}

void AddMtpFile(const std::string& path, Checkpoint& model) {
  if (!CanTakeMtpBlock(model.metadata)) return;
  std::error_code error;
  const fs::path whole = fs::absolute(path, error);
  std::vector<std::string> paths;
  for (const fs::path& folder : FoldersOf(whole)) {
    for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
      if (absl::StartsWith(entry->path().filename().string(), "mtp-")) paths.push_back(entry->path());
    }
  }
  if (const std::string chosen = ChooseMtpFile(whole, paths); !chosen.empty())
    TakeBlock(chosen, ReadGguf(chosen), model);
}

void AddRemoteMtpFile(const RemoteFile& file, Checkpoint& model) {
  if (CanTakeMtpBlock(model.metadata)) TakeBlock(file.name, ReadGgufShapes({file}), model);
}

}  // namespace tandem
