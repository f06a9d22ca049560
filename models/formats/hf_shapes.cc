#include "models/formats/hf_shapes.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/families/family.h"
#include "models/formats/messages.h"
#include "models/formats/mtp_block.h"
#include "models/formats/tensor_views.h"

namespace tandem {
namespace {

std::optional<DType> TypeOfTorch(const std::optional<std::string>& name) {
  if (name == "bfloat16") return DType::kBF16;
  if (name == "float16") return DType::kF16;
  return name == "float32" ? std::optional(DType::kF32) : std::nullopt;
}

}  // namespace

ShapeLister::ShapeLister(const HfConfig& config, DType type)
    : config_(config), type_(type), width_(config.Setting("embedding_length")) {}

std::vector<Tensor> ShapeLister::List(int64_t vocabulary) && {
  constexpr int64_t kTooManyLayers = 4096;
  Matrix("token_embd", vocabulary, width_);
  Floats("output_norm.weight", width_);
  if (config_.tied_head != true) Matrix("output", vocabulary, width_);
  config_.family->list_rest(*this);
  if (!config_.rope_divisors.empty())
    tensors_.push_back(VectorOf("rope_freqs.weight", config_.rope_divisors));
  for (int64_t layer = 0; layer < std::min(config_.Setting("block_count"), kTooManyLayers); ++layer) {
    prefix_ = absl::StrCat("blk.", layer, ".");
    config_.family->list_layer(*this, layer);
  }
  return std::move(tensors_);
}

void ShapeLister::Matrix(const std::string& name, int64_t rows, int64_t cols, int64_t count) {
  const DType type = count > 1 && config_.mxfp4_experts && cols % 32 == 0 ? DType::kMXFP4 : type_;
  tensors_.push_back(
      {prefix_ + name + ".weight", rows * count == 1 ? DType::kF32 : type, count, rows, cols, {}});
}

void ShapeLister::Floats(const char* name, int64_t cols, int64_t rows) {
  tensors_.push_back({prefix_ + name, DType::kF32, 1, rows, cols, {}});
}

void ShapeLister::AddAttention() {
  AddAttention(config_.head_size, config_.Setting("attention.head_count_kv"), /*values=*/true);
}

void ShapeLister::AddAttention(int64_t head_size, int64_t kv_heads, bool values) {
  const AttentionStyle& style = config_.family->attention;
  const int64_t queries = config_.Setting("attention.head_count") * head_size;
  const int64_t keys = kv_heads * head_size;
  Matrix("attn_q", style.gated && !style.gates_apart ? 2 * queries : queries, width_);
  if (style.gates_apart) Matrix("attn_gate", queries, width_);
  if (keys > 0) Matrix("attn_k", keys, width_);
  if (keys > 0 && values) Matrix("attn_v", keys, width_);
  Matrix("attn_output", width_, queries);
  if (style.qkv_biases) {
    Floats("attn_q.bias", queries);
    for (const char* name : {"attn_k.bias", "attn_v.bias"}) Floats(name, keys);
  }
  if (style.qk_norm) Floats("attn_q_norm.weight", head_size);
  if (style.qk_norm && keys > 0) Floats("attn_k_norm.weight", head_size);
}

void ShapeLister::AddMlp(const std::string& suffix, int64_t channels, int64_t count) {
  for (const char* name : {"ffn_gate", "ffn_up"}) Matrix(name + suffix, channels, width_, count);
  Matrix("ffn_down" + suffix, width_, channels, count);
}

void ShapeLister::AddFeedForward() {
  if (config_.experts == 0) return AddMlp("", config_.Setting("feed_forward_length"));
  Floats("ffn_gate_inp.weight", width_, config_.experts);
  AddMlp("_exps", config_.Setting("expert_feed_forward_length"), config_.experts);
}

void ListTransformerLayer(ShapeLister& shapes, int64_t /*layer*/) {
  shapes.Floats("attn_norm.weight", shapes.width());
  shapes.AddAttention();
  shapes.Floats("ffn_norm.weight", shapes.width());
  shapes.AddFeedForward();
}

absl::StatusOr<Checkpoint> ShapesOfHfConfig(const JsonView& root, const std::string& path, bool any_type) {
  ASSIGN_OR_RETURN(const HfConfig config, TranslateHfConfig(root, path));
  const auto setting = [&](const char* key) { return root["text_config"][key].Or(root[key]); };
  const int64_t vocabulary = config.vocabulary;
  if (vocabulary < 1) return Damaged(path, "has no positive whole number as 'vocab_size'");
  for (const char* key : {"attention_bias", "mlp_bias"}) {
    if (config.family->attention.qkv_biases || setting(key).Bool() != true) continue;
    return absl::UnimplementedError(
        absl::StrCat(path, " has ", key, " set, which tandem does not support; use another model"));
  }
  const std::optional<DType> type = TypeOfTorch(setting("dtype").Or(setting("torch_dtype")).Text());
  if (!type && !any_type) {
    return absl::FailedPreconditionError(absl::StrCat(path, " ", kGiveWeightType));
  }
  spdlog::info("the tensors' shapes are taken from {} alone", path);
  Checkpoint checkpoint;
  checkpoint.tensors = ShapeLister(config, type.value_or(DType::kF32)).List(vocabulary);
  checkpoint.metadata = config.metadata;
  if (config.family->has_mtp && setting("mtp_num_hidden_layers").Int().value_or(0) > 0) {
    AddMtpShapes(checkpoint, config.Setting("block_count"), config.Setting("full_attention_interval") - 1,
                 config.Setting("embedding_length"), type.value_or(DType::kF32));
  }
  return checkpoint;
}

}  // namespace tandem
