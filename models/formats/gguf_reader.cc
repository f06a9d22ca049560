#include "models/formats/gguf_reader.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/families/family.h"
#include "models/formats/gguf_dialects.h"
#include "models/formats/gguf_header.h"
#include "models/formats/messages.h"
#include "models/formats/mtp_block.h"
#include "models/formats/shard_name.h"
#include "models/formats/tensor_views.h"
#include "models/formats/zero_fill.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

struct Shard {
  std::string path;
  uint64_t bytes = 0;
  GgufHeader header;
  std::shared_ptr<const MappedFile> file = {};  // Null if only the header is here.
  FileStamp stamp = {};
};

absl::StatusOr<Shard> OpenShard(const std::string& path) {
  FileStamp stamp = FileStamp::Of(path);
  ASSIGN_OR_RETURN(auto file, MappedFile::Open(path));
  ASSIGN_OR_RETURN(GgufHeader header, ReadGgufHeader(*file));
  return Shard{path, file->bytes().size(), std::move(header), file, std::move(stamp)};
}

// A link may have the shard's name and its target none, as in a download cache, or the other way round.
std::optional<ShardName> FindShardName(fs::path path) {
  for (std::error_code not_a_link; !not_a_link;) {
    if (auto name = ShardName::Parse(path)) return name;
    path = path.parent_path() / fs::read_symlink(path, not_a_link);
  }
  return std::nullopt;
}

absl::StatusOr<std::vector<Shard>> OpenShards(const std::string& path) {
  ASSIGN_OR_RETURN(Shard given, OpenShard(path));
  ASSIGN_OR_RETURN(const int64_t count, given.header.metadata.Int("split.count", 1));
  std::vector<Shard> shards;
  if (count <= 1) {
    shards.push_back(std::move(given));
    return shards;
  }
  const std::optional<ShardName> name = FindShardName(path);
  if (!name || name->count != count) {
    return absl::FailedPreconditionError(absl::StrCat(
        path, " is one of ", count, " shards; keep them in one folder under their own names, which end in ",
        "-00001-of-", absl::Dec(count, absl::kZeroPad5), ".gguf and so on"));
  }
  for (int i = 0; i < count; ++i) {
    absl::StatusOr<Shard> shard = OpenShard(name->Path(i));
    if (absl::IsNotFound(shard.status())) {
      return absl::NotFoundError(absl::StrCat("shard ", name->Path(i), " is missing; download all ", count,
                                              " shards into one folder"));
    }
    RETURN_IF_ERROR(shard.status());
    shards.push_back(*std::move(shard));
  }
  return shards;
}

absl::Status CheckIsOneSet(const std::string& path, const std::vector<Shard>& shards) {
  const auto count = static_cast<int64_t>(shards.size());
  if (count == 1 && shards[0].header.metadata.Int("split.count").value_or(1) <= 1) return absl::OkStatus();
  int64_t tensors = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Metadata& keys = shards[i].header.metadata;
    if (keys.Int("split.no").value_or(-1) != i || keys.Int("split.count").value_or(-1) != count) {
      return Damaged(shards[i].path, absl::StrCat("is not shard ", i + 1, " of ", count));
    }
    tensors += static_cast<int64_t>(shards[i].header.records.size());
  }
  if (shards.front().header.metadata.Int("split.tensors.count").value_or(tensors) != tensors) {
    return absl::DataLossError(
        absl::StrCat("the shards of ", path, " come from different sets; download them again"));
  }
  return absl::OkStatus();
}

absl::Status CheckIsLanguageModel(const std::string& path, const Metadata& metadata) {
  const std::string kind = metadata.String("general.type").value_or("");
  if (kind == "mmproj" || metadata.String("general.architecture").value_or("") == "clip") {
    return absl::FailedPreconditionError(
        path + " is an mmproj file, the vision part of a model; give the language model's own GGUF file");
  }
  if (kind == "adapter" || metadata.Has("adapter.type")) {
    return absl::FailedPreconditionError(path + " is a LoRA adapter; merge it into its base model first");
  }
  if (kind == "imatrix") {
    return absl::FailedPreconditionError(path + " is an importance matrix; give the model's own GGUF file");
  }
  return absl::OkStatus();
}

bool HasMtpTensor(const std::vector<Shard>& shards, int64_t layer) {
  const std::string name = MtpTensorName(layer);
  return std::any_of(shards.begin(), shards.end(), [&](const Shard& shard) {
    return std::any_of(shard.header.records.begin(), shard.header.records.end(),
                       [&](const GgufHeader::Record& record) { return record.name == name; });
  });
}

// Removes the layers for multi-token prediction from the settings, and returns the index of the first. Some
// files have such a layer without its key, or do not count it as a block, so its tensor decides.
absl::StatusOr<std::optional<int64_t>> DropDraftLayers(const std::string& path,
                                                       const std::vector<Shard>& shards, Metadata& metadata) {
  const std::string prefix = metadata.String("general.architecture").value_or("") + ".";
  ASSIGN_OR_RETURN(int64_t drafts, metadata.Int(prefix + "nextn_predict_layers", 0));
  if (drafts == 0 && metadata.Int(prefix + "block_count").value_or(0) < 1) return std::optional<int64_t>();
  ASSIGN_OR_RETURN(const int64_t blocks, metadata.Int(prefix + "block_count"));
  if (drafts < 0 || drafts >= blocks) {
    return Damaged(path, absl::StrCat("has a nextn_predict_layers of ", drafts, " with ", blocks, " blocks"));
  }
  if (blocks > 1 && HasMtpTensor(shards, blocks - 1)) {
    drafts = std::max<int64_t>(drafts, 1);
  } else if (HasMtpTensor(shards, blocks)) {
    drafts = 0;
  } else if (drafts == 0) {
    return std::optional<int64_t>();
  }
  metadata.Erase(prefix + "nextn_predict_layers");
  metadata.Set(prefix + "block_count", blocks - drafts);
  for (const char* key : {"attention.head_count", "attention.head_count_kv", "attention.recurrent_layers",
                          "feed_forward_length"}) {
    const auto per_layer = metadata.Ints(prefix + key);
    if (per_layer.ok() && static_cast<int64_t>((*per_layer)->size()) == blocks) {
      metadata.Set(prefix + key, std::vector<int64_t>((*per_layer)->begin(), (*per_layer)->end() - drafts));
    }
  }
  return std::optional(blocks - drafts);
}

// The N of "blk.N.…", or -1.
int64_t LayerOf(const std::string& name) {
  int64_t layer = 0;
  const bool found =
      absl::StartsWith(name, "blk.") && absl::SimpleAtoi(name.substr(4, name.find('.', 4) - 4), &layer);
  return found ? layer : -1;
}

// A model runs without the block, so one of unknown types is left out.
bool KeepsMtpBlock(const Metadata& metadata, const std::vector<Shard>& shards, int64_t layer) {
  for (const Shard& shard : shards) {
    for (const GgufHeader::Record& record : shard.header.records) {
      if (LayerOf(record.name) == layer && !DTypeFromId(record.type_id)) return false;
    }
  }
  return HasMtpTensor(shards, layer) && CanTakeMtpBlock(metadata);
}

absl::Status UnsupportedType(const std::string& path, const GgufHeader::Record& record) {
  constexpr std::pair<uint32_t, const char*> kNames[] = {
      {9, "Q8_1"},   {15, "Q8_K"},  {16, "IQ2_XXS"},  {17, "IQ2_XS"},   {19, "IQ1_S"},
      {22, "IQ2_S"}, {24, "I8"},    {25, "I16"},      {26, "I32"},      {27, "I64"},
      {28, "F64"},   {29, "IQ1_M"}, {31, "Q4_0_4_4"}, {32, "Q4_0_4_8"}, {33, "Q4_0_8_8"},
      {34, "TQ1_0"}, {35, "TQ2_0"}, {40, "NVFP4"},    {41, "Q1_0"}};
  std::string type = absl::StrCat("number ", record.type_id);
  for (const auto& [id, name] : kNames) {
    if (id == record.type_id) type = name;
  }
  std::string supported;
  for (const DTypeInfo& info : kDTypes)
    absl::StrAppend(&supported, supported.empty() ? "" : ", ", std::string(info.name));
  return absl::UnimplementedError(absl::StrCat(
      path, ": tensor ", Quoted(record.name), " has type ", type, ", and tandem reads only ", supported,
      "; use this model's Q4_K_M or Q8_0 file, or make a smaller one from that with 'tandem convert'"));
}

// Only a warning, since a tool may have appended something on purpose.
void WarnIfTooLong(const Shard& shard) {
  const auto& records = shard.header.records;
  const auto last = std::max_element(records.begin(), records.end(),
                                     [](const auto& a, const auto& b) { return a.offset < b.offset; });
  if (last == records.end()) return;
  const std::optional<DType> type = DTypeFromId(last->type_id);
  const uint64_t file_bytes = shard.file->bytes().size();
  if (!type || last->offset > file_bytes) return;
  const uint64_t end =
      shard.header.data_offset + last->offset + RowBytes(*type, last->cols) * last->rows * last->count;
  if (file_bytes < end + shard.header.alignment) return;
  spdlog::warn(
      "{} has {} bytes after its last tensor; if a download was resumed wrongly, its weights are damaged, so "
      "compare its checksum",
      shard.file->path(), file_bytes - end);
}

absl::Status AddTensors(const Shard& shard, std::optional<int64_t> layers, std::vector<Tensor>& tensors) {
  const std::string& path = shard.path;
  const uint64_t file_bytes = shard.bytes;
  std::vector<TensorPlace> places;
  for (const GgufHeader::Record& record : shard.header.records) {
    const std::string name = UsualTensorName(record.name);
    if (name.empty() || (layers && LayerOf(name) >= *layers)) continue;
    const std::optional<DType> type = DTypeFromId(record.type_id);
    if (!type) return UnsupportedType(path, record);
    if (record.cols % InfoOf(*type).block_weights != 0) {
      return Damaged(path, absl::StrCat("is damaged: the rows of tensor ", Quoted(record.name),
                                        " are not whole ", std::string(InfoOf(*type).name), " blocks"));
    }
    Tensor tensor = {name, *type, record.count, record.rows, record.cols, {}};
    // The offset is bounded first, so that the sum cannot wrap.
    const uint64_t offset = shard.header.data_offset + std::min(record.offset, file_bytes);
    if (offset + tensor.bytes() > file_bytes) {
      return Damaged(path, absl::StrCat("is cut short: it ends after ", file_bytes, " bytes, before tensor ",
                                        Quoted(record.name), " does"));
    }
    if (shard.file) MapRows(shard.file, offset, tensor);
    places.push_back({tensor.name, offset, tensor.bytes(), tensor.row_bytes(), tensor.type});

    const size_t fused_at = tensor.name.find("ffn_gate_up_exps.weight");
    if (fused_at == std::string::npos) {
      tensors.push_back(std::move(tensor));
      continue;
    }
    if (tensor.rows % 2 != 0)
      return Damaged(path, absl::StrCat("has an odd number of rows in ", Quoted(tensor.name)));
    const std::string layer = tensor.name.substr(0, fused_at);
    auto [gate, up] = SplitRows(tensor, layer + "ffn_gate_exps.weight", layer + "ffn_up_exps.weight");
    tensors.push_back(std::move(gate));
    tensors.push_back(std::move(up));
  }
  if (!shard.file) return absl::OkStatus();
  WarnIfTooLong(shard);
  return CheckNotZeroFilled(*shard.file, places);
}

absl::StatusOr<Checkpoint> JoinShards(const std::string& path, std::vector<Shard> shards) {
  RETURN_IF_ERROR(CheckIsOneSet(path, shards));
  Checkpoint checkpoint;
  checkpoint.metadata = std::move(shards.front().header.metadata);
  checkpoint.stored_types = std::move(shards.front().header.stored_types);
  for (const char* key : {"split.no", "split.count", "split.tensors.count", "general.alignment"}) {
    checkpoint.metadata.Erase(key);
  }
  RETURN_IF_ERROR(CheckIsLanguageModel(path, checkpoint.metadata));
  ASSIGN_OR_RETURN(std::optional<int64_t> layers, DropDraftLayers(path, shards, checkpoint.metadata));
  const bool keeps_mtp = layers && KeepsMtpBlock(checkpoint.metadata, shards, *layers);
  if (keeps_mtp) ++*layers;
  RETURN_IF_ERROR(AdoptUsualSettings(path, checkpoint.metadata));
  for (const Shard& shard : shards) {
    RETURN_IF_ERROR(AddTensors(shard, layers, checkpoint.tensors));
    if (shard.file) checkpoint.files.push_back(shard.stamp);
  }
  RETURN_IF_ERROR(StackExperts(path, checkpoint.tensors));
  if (keeps_mtp) DeclareMtpBlock(checkpoint);
  if (const Family* family = FindArchitecture(checkpoint.metadata).family) family->adopt_dialect(checkpoint);

  std::set<std::string_view> names;
  for (const Tensor& tensor : checkpoint.tensors) {
    if (!names.insert(tensor.name).second) {
      return Damaged(path, absl::StrCat("is damaged: tensor ", Quoted(tensor.name), " appears twice"));
    }
  }
  return checkpoint;
}

}  // namespace

absl::StatusOr<Checkpoint> ReadGguf(const std::string& path) {
  ASSIGN_OR_RETURN(std::vector<Shard> shards, OpenShards(path));
  return JoinShards(path, std::move(shards));
}

absl::StatusOr<Checkpoint> ReadGgufShapes(const std::vector<RemoteFile>& files) {
  std::vector<Shard> shards;
  for (const RemoteFile& file : files) {
    ASSIGN_OR_RETURN(GgufHeader header, ReadGgufHeader(file));
    shards.push_back({file.name, file.bytes, std::move(header)});
  }
  ASSIGN_OR_RETURN(Checkpoint checkpoint, JoinShards(files.front().name, std::move(shards)));
  // The one tensor that describing a model reads. Its values have no bearing on a plan.
  constexpr int64_t kMostDivisors = 1 << 16;
  for (Tensor& tensor : checkpoint.tensors) {
    if (tensor.name != "rope_freqs.weight") continue;
    tensor = VectorOf(tensor.name, std::vector<float>(std::min(tensor.cols, kMostDivisors), 1));
  }
  return checkpoint;
}

}  // namespace tandem
