#include "models/formats/hf_tensors.h"

#include <spdlog/spdlog.h>

#include <cstring>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "kernels/base/status.h"
#include "models/families/family.h"
#include "models/formats/messages.h"
#include "models/formats/safetensors.h"
#include "models/formats/tensor_views.h"

namespace tandem {
namespace {

bool IsTextWeight(const std::string& name) {
  for (const char* prefix :
       {"visual.", "vision_tower.", "multi_modal_projector.", "audio_tower.", "embed_vision.", "embed_audio.",
        "vision_embedder.", "vision_adapter.", "vision_projection."}) {
    if (absl::StartsWith(absl::StripPrefix(name, "model."), prefix)) return false;
  }
  return !absl::EndsWith(name, "rotary_emb.inv_freq");
}

bool IsMtpWeight(const std::string& name) {
  return absl::StartsWith(name, "mtp.") || absl::StartsWith(name, "model.mtp.");
}

// Models that see images have the language model a level deeper, and Mixtral has names of its own.
// An embedding model's are a level higher.
std::string UsualHfName(const std::string& name) {
  for (const char* start : {"embed_tokens.", "layers.", "norm."}) {
    if (absl::StartsWith(name, start)) return UsualHfName("model." + name);
  }
  return absl::StrReplaceAll(name, {{"model.language_model.", "model."},
                                    {"language_model.", ""},
                                    {"model.mtp.", "mtp."},
                                    {".block_sparse_moe.", ".mlp."},
                                    {".w1.weight", ".gate_proj.weight"},
                                    {".w2.weight", ".down_proj.weight"},
                                    {".w3.weight", ".up_proj.weight"}});
}

bool AreIdentical(const Tensor& a, const Tensor& b) {
  if (a.type != b.type || a.count != b.count || a.rows != b.rows || a.cols != b.cols) return false;
  std::vector<uint8_t> a_row(a.row_bytes());
  std::vector<uint8_t> b_row(b.row_bytes());
  for (int64_t i = 0; i < a.count * a.rows; ++i) {
    if (std::memcmp(a.row(i, a_row.data()), b.row(i, b_row.data()), a_row.size()) != 0) return false;
  }
  return true;
}

}  // namespace

absl::StatusOr<std::vector<Tensor>> TensorTranslator::Translate(std::vector<Tensor> source) && {
  for (Tensor& tensor : source) {
    const std::string name = UsualHfName(tensor.name);
    if (!source_.emplace(name, std::move(tensor)).second) Fail(name, "appears twice");
  }
  if (config_.tied_head == true) TieHead();
  if (config_.tied_head == false && source_.count("lm_head.weight") == 0)
    Fail("lm_head.weight", "is missing");
  if (source_.count("model.embed_tokens.weight") == 0) Fail("model.embed_tokens.weight", "is missing");

  Rename("model.embed_tokens.weight", "token_embd.weight");
  if (config_.family->hf_last_norm_as_is) {
    Rename("model.norm.weight", "output_norm.weight");
  } else {
    RenameNorm("model.norm.weight", "output_norm.weight");
  }
  Rename("lm_head.weight", "output.weight");
  config_.family->translate_rest(*this);
  if (!config_.rope_divisors.empty()) result_.push_back(VectorOf("rope_freqs.weight", config_.rope_divisors));
  const int64_t layers = config_.Setting("block_count");
  for (int64_t layer = 0; layer < layers && status_.ok(); ++layer)
    TranslateLayer(absl::StrCat("model.layers.", layer, "."), layer);
  RETURN_IF_ERROR(status_);
  TranslateMtp(layers);
  if (!source_.empty()) {
    return absl::UnimplementedError(absl::StrCat(
        folder_, " has the tensor ", Quoted(source_.begin()->first), ", which is no part of a ", layers,
        "-layer ", config_.architecture, " model as tandem knows it; use an unmodified model"));
  }
  return std::move(result_);
}

void TensorTranslator::Fail(const std::string& name, const char* fault) {
  status_.Update(Damaged(folder_, absl::StrCat("is damaged: tensor ", Quoted(name), " ", fault)));
}

bool TensorTranslator::Expect(bool fits, const Tensor& tensor) {
  if (!fits) Fail(tensor.name, "has a shape that does not fit config.json");
  return fits;
}

void TensorTranslator::ExpectPresence(const char* source, bool wanted, const char* setting) {
  if ((source_.count(from_ + source) > 0) == wanted) return;
  const std::string fault =
      absl::StrCat(wanted ? "is missing" : "is present", ", which does not fit ", setting, " in config.json");
  Fail(from_ + source, fault.c_str());
}

std::optional<Tensor> TensorTranslator::Take(const std::string& name) {
  auto node = source_.extract(from_ + name);
  return node.empty() ? std::nullopt : std::optional(std::move(node.mapped()));
}

// As in Transformers, either name may hold the one matrix, and a head that differs stays a head.
void TensorTranslator::TieHead() {
  const auto head = source_.find("lm_head.weight");
  if (head == source_.end()) return;
  const auto [embedding, added] = source_.emplace("model.embed_tokens.weight", head->second);
  if (added || AreIdentical(embedding->second, head->second)) {
    source_.erase(head);
  } else {
    spdlog::warn(
        "{} sets tie_word_embeddings, but its lm_head.weight differs from the embedding, so both are used",
        folder_);
  }
}

// A model runs without the block, so a fault in it only leaves it out.
void TensorTranslator::TranslateMtp(int64_t layer) {
  const size_t others = result_.size();
  if (source_.count("mtp.fc.weight") > 0) {
    TranslateLayer("mtp.layers.0.", layer);
    from_ = "mtp.";
    Rename("fc.weight", "nextn.eh_proj.weight");
    RenameNorm("pre_fc_norm_embedding.weight", "nextn.enorm.weight");
    RenameNorm("pre_fc_norm_hidden.weight", "nextn.hnorm.weight");
    RenameNorm("norm.weight", "nextn.shared_head_norm.weight");
  }
  if (!status_.ok()) {
    spdlog::warn("the model's MTP block is left out: {}", std::string{status_.message()});
    result_.resize(others);
  }
  source_.erase(source_.lower_bound("mtp."), source_.lower_bound("mtp/"));
}

void TensorTranslator::TranslateLayer(std::string from, int64_t layer) {
  index_ = layer;
  from_ = std::move(from);
  to_ = absl::StrCat("blk.", layer, ".");
  if (source_.count(from_ + "input_layernorm.weight") == 0)
    return Fail(from_ + "input_layernorm.weight", "is missing");
  config_.family->translate_layer(*this);
  if (config_.experts == 0 || config_.family->hf_experts == nullptr) return;
  const std::string prefix = config_.family->hf_experts;
  Rename((prefix + "down_proj").c_str(), "ffn_down_exps.weight");
  if (const std::optional<Tensor> fused = Take(prefix + "gate_up_proj")) {
    if (!Expect(fused->rows % 2 == 0, *fused)) return;
    auto [gate, up] = SplitRows(*fused, to_ + "ffn_gate_exps.weight", to_ + "ffn_up_exps.weight");
    result_.push_back(std::move(gate));
    result_.push_back(std::move(up));
  } else {
    for (const char* part : {"gate", "up", "down"}) StackExperts(prefix, part);
  }
}

void TensorTranslator::StackExperts(const std::string& prefix, const char* part) {
  std::vector<Tensor> experts;
  for (int64_t i = 0; i < config_.experts; ++i) {
    const std::string name = absl::StrCat(prefix, i, ".", part, "_proj.weight");
    std::optional<Tensor> expert = Take(name);
    if (!expert) return Fail(from_ + name, "is missing");
    if (!CanStack(experts.empty() ? *expert : experts.front(), *expert)) {
      return Fail(from_ + name, "differs from the first expert's in shape or type");
    }
    experts.push_back(*std::move(expert));
  }
  result_.push_back(Stack(std::move(experts)));
  result_.back().name = absl::StrCat(to_, "ffn_", part, "_exps.weight");
}

void TensorTranslator::Rename(const char* source, const char* target, const Conversion& convert) {
  std::optional<Tensor> found = Take(source);
  if (found) Put(target, convert ? convert(*std::move(found)) : *std::move(found));
}

void TensorTranslator::Put(const char* target, Tensor tensor) {
  tensor.name = to_ + target;
  const bool is_vector = tensor.count * tensor.rows == 1 && !IsQuantized(tensor.type);
  result_.push_back(is_vector ? ToFloat(std::move(tensor)) : std::move(tensor));
}

void TensorTranslator::RenameNorm(const char* source, const char* target) {
  if (!config_.family->hf_norms_less_one) return Rename(source, target);
  Rename(source, target, [](const Tensor& norm) { return ToFloat(norm, [](float w) { return w + 1; }); });
}

void TensorTranslator::RenameAttention() {
  const Conversion rotary = [this](const Tensor& tensor) {
    return config_.family->attention.adjacent_rope ? InterleaveHalves(tensor) : tensor;
  };
  Rename("self_attn.q_proj.weight", "attn_q.weight", rotary);
  Rename("self_attn.k_proj.weight", "attn_k.weight", rotary);
  Rename("self_attn.v_proj.weight", "attn_v.weight");
  Rename("self_attn.q_proj.bias", "attn_q.bias", rotary);
  Rename("self_attn.k_proj.bias", "attn_k.bias", rotary);
  Rename("self_attn.v_proj.bias", "attn_v.bias");
  if (config_.family->attention.gates_apart) Rename("self_attn.gate_proj.weight", "attn_gate.weight");
  if (config_.query_gain) {
    Put("attn_q_norm.weight", VectorOf("", std::vector<float>(config_.head_size, *config_.query_gain)));
    Put("attn_k_norm.weight", VectorOf("", std::vector<float>(config_.head_size, 1)));
  } else {
    RenameNorm("self_attn.q_norm.weight", "attn_q_norm.weight");
    RenameNorm("self_attn.k_norm.weight", "attn_k_norm.weight");
  }
  Rename("self_attn.o_proj.weight", "attn_output.weight");
}

void TensorTranslator::RenameFeedForward() {
  Rename("mlp.gate_proj.weight", "ffn_gate.weight");
  Rename("mlp.up_proj.weight", "ffn_up.weight");
  Rename("mlp.down_proj.weight", "ffn_down.weight");
  Rename("mlp.gate.weight", "ffn_gate_inp.weight", [](const Tensor& router) { return ToFloat(router); });
}

Tensor TensorTranslator::InterleaveHalves(const Tensor& tensor) {
  const int64_t size = config_.head_size;
  const IndexMap source = [size](int64_t i) { return i / size * size + i % 2 * (size / 2) + i % size / 2; };
  if (!Expect((tensor.rows == 1 ? tensor.cols : tensor.rows) % size == 0, tensor)) return tensor;
  return tensor.rows == 1 ? PermuteColumns(tensor, 1, source) : PermuteRows(tensor, source);
}

void TranslateTransformerLayer(TensorTranslator& layer) {
  layer.RenameNorm("input_layernorm.weight", "attn_norm.weight");
  layer.RenameAttention();
  layer.RenameFeedForward();
  layer.RenameNorm("post_attention_layernorm.weight", "ffn_norm.weight");
}

absl::StatusOr<std::vector<Tensor>> ReadHfTensors(const std::string& folder, const HfConfig& config) {
  const auto read = [&](bool mtp) {
    return ReadSafetensors(
        folder, [mtp](const std::string& name) { return IsTextWeight(name) && (mtp || !IsMtpWeight(name)); });
  };
  absl::StatusOr<std::vector<Tensor>> source = read(config.family->has_mtp);
  if (const absl::Status fault = source.status();
      !fault.ok() && config.family->has_mtp && (source = read(false)).ok())
    spdlog::warn("the model's MTP block is left out: {}", std::string{fault.message()});
  RETURN_IF_ERROR(source.status());
  return TensorTranslator(folder, config).Translate(*std::move(source));
}

}  // namespace tandem
