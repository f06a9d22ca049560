#include "tools/convert/synth.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/formats/mtp_block.h"
#include "models/spec.h"
#include "tools/convert/random_weights.h"
#include "tools/convert/synth_tokenizer.h"

namespace tandem {
namespace {

constexpr int64_t kVocabulary = 248320;
constexpr int64_t kWidth = 2048;
constexpr int64_t kHeads = 16;
constexpr int64_t kKvHeads = 2;
constexpr int64_t kHeadSize = 256;
constexpr int64_t kExperts = 256;
constexpr int64_t kExpertWidth = 512;
constexpr int64_t kKeyHeads = 16;
constexpr int64_t kValueHeads = 32;
constexpr int64_t kStateSize = 128;
constexpr int64_t kTaps = 4;
constexpr int64_t kAttentionInterval = 4;

// The 35B's metadata, and its tensors without rows.
class FlagshipShapes {
 public:
  explicit FlagshipShapes(int layers) : layers_(layers) {}

  Checkpoint Build() {
    SetMetadata();
    AddMatrix("token_embd", {1, kVocabulary, kWidth});
    AddNorm("output_norm", kWidth);
    AddMatrix("output", {1, kVocabulary, kWidth});
    for (int layer = 0; layer < layers_; ++layer) {
      prefix_ = absl::StrCat("blk.", layer, ".");
      AddNorm("attn_norm", kWidth);
      if ((layer + 1) % kAttentionInterval == 0) {
        AddAttention();
      } else {
        AddDeltaRule();
      }
      AddNorm("post_attention_norm", kWidth);
      AddExperts();
    }
    return std::move(model_);
  }

 private:
  struct Shape {
    int64_t count;
    int64_t rows;
    int64_t cols;
  };

  void SetMetadata() {
    Metadata& metadata = model_.metadata;
    metadata.Set("general.architecture", std::string("qwen35moe"));
    metadata.Set("general.name", absl::StrCat("Synthetic 35B-A3B, ", layers_, " layers of random weights"));
    const std::pair<std::string, int64_t> sizes[] = {
        {"block_count", layers_},
        {"context_length", 262144},
        {"embedding_length", kWidth},
        {"attention.head_count", kHeads},
        {"attention.head_count_kv", kKvHeads},
        {"attention.key_length", kHeadSize},
        {"attention.value_length", kHeadSize},
        {"rope.dimension_count", kHeadSize / 4},
        {"expert_count", kExperts},
        {"expert_used_count", 8},
        {"expert_feed_forward_length", kExpertWidth},
        {"expert_shared_feed_forward_length", kExpertWidth},
        {"full_attention_interval", kAttentionInterval},
        {"ssm.group_count", kKeyHeads},
        {"ssm.time_step_rank", kValueHeads},
        {"ssm.state_size", kStateSize},
        {"ssm.inner_size", kValueHeads * kStateSize},
        {"ssm.conv_kernel", kTaps},
    };
    for (const auto& [key, size] : sizes) metadata.Set("qwen35moe." + key, size);
    metadata.Set("qwen35moe.attention.layer_norm_rms_epsilon", 1e-6);
    metadata.Set("qwen35moe.rope.freq_base", 1e7);
    metadata.Set("qwen35moe.rope.dimension_sections", std::vector<int64_t>{11, 11, 10, 0});
    SynthesizeTokenizer(kVocabulary, metadata);
  }

  void AddMatrix(const std::string& name, Shape shape) {
    model_.tensors.push_back(
        {prefix_ + name + ".weight", DType::kF32, shape.count, shape.rows, shape.cols, {}});
  }

  void AddVector(const std::string& name, int64_t size) {
    model_.tensors.push_back({prefix_ + name, DType::kF32, 1, 1, size, {}});
  }

  void AddNorm(const std::string& name, int64_t size) { AddVector(name + ".weight", size); }

  void AddAttention() {
    AddMatrix("attn_q", {1, 2 * kHeads * kHeadSize, kWidth});
    AddMatrix("attn_k", {1, kKvHeads * kHeadSize, kWidth});
    AddMatrix("attn_v", {1, kKvHeads * kHeadSize, kWidth});
    AddNorm("attn_q_norm", kHeadSize);
    AddNorm("attn_k_norm", kHeadSize);
    AddMatrix("attn_output", {1, kWidth, kHeads * kHeadSize});
  }

  void AddDeltaRule() {
    constexpr int64_t kValues = kValueHeads * kStateSize;
    constexpr int64_t kChannels = 2 * kKeyHeads * kStateSize + kValues;
    AddMatrix("attn_qkv", {1, kChannels, kWidth});
    AddMatrix("attn_gate", {1, kValues, kWidth});
    AddMatrix("ssm_alpha", {1, kValueHeads, kWidth});
    AddMatrix("ssm_beta", {1, kValueHeads, kWidth});
    AddMatrix("ssm_conv1d", {1, kChannels, kTaps});
    AddVector("ssm_a", kValueHeads);
    AddVector("ssm_dt.bias", kValueHeads);
    AddNorm("ssm_norm", kStateSize);
    AddMatrix("ssm_out", {1, kWidth, kValues});
  }

  void AddExperts() {
    AddMatrix("ffn_gate_inp", {1, kExperts, kWidth});
    AddMatrix("ffn_gate_exps", {kExperts, kExpertWidth, kWidth});
    AddMatrix("ffn_up_exps", {kExperts, kExpertWidth, kWidth});
    AddMatrix("ffn_down_exps", {kExperts, kWidth, kExpertWidth});
    AddMatrix("ffn_gate_inp_shexp", {1, 1, kWidth});
    AddMatrix("ffn_gate_shexp", {1, kExpertWidth, kWidth});
    AddMatrix("ffn_up_shexp", {1, kExpertWidth, kWidth});
    AddMatrix("ffn_down_shexp", {1, kWidth, kExpertWidth});
  }

  int layers_;
  std::string prefix_;
  Checkpoint model_;
};

}  // namespace

Checkpoint SynthesizeModel(int layers, DType type, bool pure, bool mtp) {
  Checkpoint model = FlagshipShapes(layers).Build();
  if (mtp) AddMtpShapes(model, layers, kAttentionInterval - 1, kWidth, DType::kF32);
  RandomizeWeights(model, layers, {type, pure});
  return model;
}

absl::StatusOr<Checkpoint> SynthesizeLike(Checkpoint shapes, Mix mix, bool mtp) {
  ASSIGN_OR_RETURN(const ModelSpec spec, DescribeModel(shapes));
  Metadata& metadata = shapes.metadata;
  if (mtp && !spec.mtp) {
    const auto like = std::find_if(spec.layers.begin(), spec.layers.end(), [](const Layer& layer) {
      return std::holds_alternative<Attention>(layer.mixer);
    });
    if (!CanTakeMtpBlock(metadata) || like == spec.layers.end())
      return absl::InvalidArgumentError("an MTP block needs a model like Qwen3.5 or 3.6; leave --mtp out");
    AddMtpShapes(shapes, static_cast<int>(spec.layers.size()), static_cast<int>(like - spec.layers.begin()),
                 spec.width, DType::kF32);
  }
  if (!metadata.Has("tokenizer.ggml.tokens")) {
    if (spec.vocabulary < kSmallestSynthVocabulary) {
      return absl::InvalidArgumentError(absl::StrCat("a made-up vocabulary needs ", kSmallestSynthVocabulary,
                                                     " tokens, and the model has ", spec.vocabulary,
                                                     "; give a model with its tokenizer"));
    }
    SynthesizeTokenizer(spec.vocabulary, metadata);
  }
  metadata.Set("general.name",
               "Random weights in the shape of " + metadata.String("general.name").value_or("a model"));
  shapes.stored_types.erase("general.name");
  RandomizeWeights(shapes, static_cast<int>(spec.layers.size()), mix);
  return shapes;
}

}  // namespace tandem
