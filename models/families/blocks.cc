#include "models/families/blocks.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/quant/quant.h"
#include "models/families/family.h"
#include "models/formats/tensor_views.h"
#include "models/quoted.h"

namespace tandem {
namespace {

// What the model was trained for before its RoPE was scaled.
int OriginalContext(SpecBuilder& builder) {
  constexpr int kLongest = 1 << 30;
  return builder.Count("rope.scaling.original_context_length", kLongest,
                       builder.Count("context_length", kLongest));
}

constexpr int kMaxHeads = 1024;
constexpr int kMaxHeadDim = 512;
constexpr int kMaxChannels = 1 << 18;
constexpr int kMaxExperts = 1024;
constexpr int kMaxExpertsUsed = 16;

int HeadDim(SpecBuilder& builder) {
  const int heads = builder.Count("attention.head_count", kMaxHeads);
  const int dim = builder.Count("attention.key_length", kMaxHeadDim, builder.Residual().width / heads);
  builder.Require(builder.Count("attention.value_length", kMaxHeadDim, dim) == dim,
                  "its keys and values differ in length");
  return dim;
}

int LocalHeadDim(SpecBuilder& builder) {
  const int dim = builder.Count("attention.key_length_swa", kMaxHeadDim, HeadDim(builder));
  builder.Require(builder.Count("attention.value_length_swa", kMaxHeadDim, dim) == dim,
                  "its keys and values differ in length");
  return dim;
}

std::vector<double> PlainFrequencies(SpecBuilder& builder, int dims, double base) {
  builder.Require(dims % 2 == 0, "it rotates an odd number of dimensions");
  std::vector<double> frequencies(dims / 2);
  for (int j = 0; j < dims / 2; ++j) frequencies[j] = std::pow(base, -2.0 * j / dims);
  return frequencies;
}

WeightId AddFrequencies(SpecBuilder& builder, const std::vector<double>& frequencies) {
  const auto usable = [](double frequency) {
    return frequency >= 0 && frequency <= std::numeric_limits<float>::max();
  };
  builder.Require(
      std::all_of(frequencies.begin(), frequencies.end(), usable),
      "its RoPE settings or 'rope_freqs.weight' give frequencies that are negative or not finite");
  return builder.Constants("rope_frequencies", {frequencies.begin(), frequencies.end()});
}

// Slows the low frequencies by `factor`, keeps the high ones, and blends between. Returns the scale.
float ApplyYarn(SpecBuilder& builder, double base, double factor, bool rounds,
                std::vector<double>& frequencies) {
  constexpr std::pair<const char*, double> kUsual[] = {
      {"yarn_beta_fast", 32}, {"yarn_beta_slow", 1}, {"yarn_ext_factor", 1}, {"yarn_attn_factor", 1}};
  for (const auto& [key, usual] : kUsual) {
    builder.Require(builder.Real(absl::StrCat("rope.scaling.", key), usual) == usual,
                    absl::StrCat("its YaRN scaling has its own ", key));
  }
  builder.RequireUsual("rope.scaling.mscale", {0.0, 1.0});
  const double multiplier = builder.Real("rope.scaling.yarn_log_multiplier", 0);
  builder.Require(multiplier >= 0 && std::isfinite(multiplier),
                  "its yarn_log_multiplier is negative or not finite");
  const int trained = OriginalContext(builder);
  const double dims = 2.0 * static_cast<double>(frequencies.size());
  const auto pair_that_turns = [&](double times) {
    return dims * std::log(trained / (2 * M_PI * times)) / (2 * std::log(base));
  };
  const double low = std::max(0.0, rounds ? std::floor(pair_that_turns(32)) : pair_that_turns(32));
  const double high = std::min(dims - 1, rounds ? std::ceil(pair_that_turns(1)) : pair_that_turns(1));
  for (size_t j = 0; j < frequencies.size(); ++j) {
    const double ramp = std::clamp((static_cast<double>(j) - low) / std::max(high - low, 0.001), 0.0, 1.0);
    frequencies[j] *= 1 - ramp + ramp / factor;
  }
  return static_cast<float>(YarnGain(factor, 1) / YarnGain(factor, multiplier));
}

// AttentionOp wants each head's gates after its queries.
void JoinQueriesAndGates(SpecBuilder& builder, Extent rows, Attention& attention) {
  const int dim = attention.head_dim;
  const int64_t channels = int64_t{dim} * builder.spec().axes[attention.heads].units;
  const Tensor* queries = builder.Find("attn_q.weight", 1, channels, builder.Residual().width);
  const Tensor* gates = builder.Find("attn_gate.weight", 1, channels, builder.Residual().width);
  if (queries == nullptr || gates == nullptr) return;
  const auto join = [&](const Tensor& first, const Tensor& second) {
    return builder.Adopt({InterleaveRows(first, second, dim), rows, builder.Residual(), /*is_matrix=*/true});
  };
  const bool alike = queries->type == gates->type;
  attention.q = join(*queries, alike ? *gates : ZerosLike(*queries));
  if (!alike) attention.gates = join(ZerosLike(*gates), *gates);
}

std::string ArchitecturesWithExperts() {
  std::string names;
  for (const Family& family : Families()) {
    for (const Architecture& architecture : family.architectures) {
      if (architecture.experts) absl::StrAppend(&names, names.empty() ? "" : ", ", architecture.name);
    }
  }
  return names;
}

}  // namespace

double YarnGain(double factor, double multiplier) {
  return 1 + 0.1 * multiplier * std::log(std::max(factor, 1.0));
}

Rope ReadRope(SpecBuilder& builder, const AttentionStyle& style) {
  const int head_dim = HeadDim(builder);
  const int dims = builder.Count("rope.dimension_count", head_dim, head_dim);
  const double base = builder.Positive("rope.freq_base", style.rope_base);
  std::vector<double> frequencies = PlainFrequencies(builder, dims, base);
  const int pairs = dims / 2;

  std::vector<float> divisors(pairs, 1);
  if (builder.HasTensor("rope_freqs.weight")) {
    if (const Tensor* tensor = builder.Find("rope_freqs.weight", 1, 1, pairs)) {
      std::vector<uint8_t> scratch(tensor->row_bytes());
      DequantizeRow(tensor->type, tensor->row(0, scratch.data()), pairs, divisors.data());
    }
  }
  for (int j = 0; j < pairs; ++j) frequencies[j] /= divisors[j];

  Rope rope;
  rope.adjacent = style.adjacent_rope;
  const std::string scaling = builder.Text("rope.scaling.type", "linear");
  // Files from before YaRN have the older key. In either, 0 means no scaling.
  const char* factor_key =
      builder.HasSetting("rope.scaling.factor") ? "rope.scaling.factor" : "rope.scale_linear";
  const bool scales = scaling != "none" && builder.Real(factor_key, 0) != 0;
  const bool is_plain = scaling == "none" || scaling == "default" || scaling == "mrope" || scaling.empty();
  builder.Require(
      scaling == "linear" || scaling == "yarn" || (is_plain && !scales),
      absl::StrCat("its RoPE scaling is ", Quoted(scaling), ", and linear and yarn are supported"));
  if (scales) {
    const double factor = builder.Positive(factor_key);
    if (scaling == "yarn") {
      if (style.rounds_yarn) builder.RequireUsual("rope.scaling.yarn_truncate", {true});
      const bool rounds = builder.Flag("rope.scaling.yarn_truncate", style.rounds_yarn);
      rope.scale = ApplyYarn(builder, base, factor, rounds, frequencies);
    } else {
      for (double& frequency : frequencies) frequency /= factor;
    }
  }
  rope.scale *= static_cast<float>(builder.Positive("rope.scaling.attn_factor", 1));
  rope.frequencies = AddFrequencies(builder, frequencies);
  return rope;
}

Rope ReadLocalRope(SpecBuilder& builder) {
  const int head_dim = LocalHeadDim(builder);
  const int dims = builder.Count("rope.dimension_count_swa", head_dim, head_dim);
  return {
      AddFrequencies(builder, PlainFrequencies(builder, dims, builder.Positive("rope.freq_base_swa", 1e4)))};
}

int ReadWindow(SpecBuilder& builder, int usual_period) {
  constexpr int kLongest = 1 << 30;
  constexpr char kPattern[] = "attention.sliding_window_pattern";
  const bool slides = builder.IsList(kPattern)
                          ? builder.CountOrZero(kPattern, 1) == 1
                          : (builder.layer() + 1) % builder.Count(kPattern, kLongest, usual_period) != 0;
  return slides ? builder.CountOrZero("attention.sliding_window", kLongest) : 0;
}

void ReadLogitCap(SpecBuilder& builder) {
  if (builder.Real("final_logit_softcapping", 0) != 0)
    builder.spec().logit_cap = static_cast<float>(builder.Positive("final_logit_softcapping"));
}

Attention ReadAttention(SpecBuilder& builder, const AttentionStyle& style, const Rope& rope, int window) {
  const int heads = builder.Count("attention.head_count", kMaxHeads);
  const int kv_heads = builder.Count("attention.head_count_kv", heads, heads);
  builder.Require(heads % kv_heads == 0, "its query heads are no multiple of its KV heads");

  Attention attention;
  attention.group_size = heads / kv_heads;
  attention.heads = builder.AddAxis("heads", heads, attention.group_size);
  attention.head_dim = window > 0 ? LocalHeadDim(builder) : HeadDim(builder);
  attention.window = window;
  if (style.unscaled_scores) attention.score_scale = 1;
  attention.gated = style.gated;
  attention.rope = rope;
  attention.query_growth = static_cast<float>(builder.Real("attention.temperature_scale", 0));
  if (attention.query_growth != 0) attention.growth_period = OriginalContext(builder);

  const int dim = attention.head_dim;
  if (!style.scales_scores)
    builder.RequireUsual("attention.scale", {0.0, 1 / std::sqrt(static_cast<double>(dim))});
  const Extent q = {attention.heads, style.gated ? 2 * dim : dim};
  const Extent kv = {attention.heads, dim, /*repeats=*/1, attention.group_size};
  if (style.gates_apart) {
    JoinQueriesAndGates(builder, q, attention);
  } else {
    attention.q = builder.Matrix("attn_q", q, builder.Residual());
  }
  attention.k = builder.Matrix("attn_k", kv, builder.Residual());
  if (!style.values_may_be_keys || builder.HasTensor("attn_v.weight"))
    attention.v = builder.Matrix("attn_v", kv, builder.Residual());
  attention.out = builder.Matrix("attn_output", builder.Residual(), {attention.heads, dim});
  if (builder.HasTensor("attn_q.bias")) attention.q_bias = builder.Vector("attn_q.bias", q);
  if (builder.HasTensor("attn_k.bias")) attention.k_bias = builder.Vector("attn_k.bias", kv);
  if (attention.v != kAbsent && builder.HasTensor("attn_v.bias"))
    attention.v_bias = builder.Vector("attn_v.bias", kv);
  if (style.qk_norm) {
    attention.q_norm = builder.Norm("attn_q_norm", dim);
    attention.k_norm = builder.Norm("attn_k_norm", dim);
  }
  return attention;
}

Mlp ReadFeedForward(SpecBuilder& builder, const std::string& size_key, const std::string& suffix, int count) {
  const int size = builder.Count(size_key, kMaxChannels);
  const Extent channels = {builder.AddAxis("ffn" + suffix, size, /*preferred_step=*/32), 1};
  Mlp mlp;
  mlp.gate = builder.Matrix("ffn_gate" + suffix, channels, builder.Residual(), count);
  mlp.up = builder.Matrix("ffn_up" + suffix, channels, builder.Residual(), count);
  mlp.down = builder.Matrix("ffn_down" + suffix, builder.Residual(), channels, count);
  return mlp;
}

Mlp ReadMlp(SpecBuilder& builder) {
  builder.Require(
      builder.CountOrZero("expert_count", kMaxExperts) == 0,
      absl::StrCat("it has experts, which only these architectures may have: ", ArchitecturesWithExperts()));
  return ReadFeedForward(builder, "feed_forward_length", "", 1);
}

Moe ReadMoe(SpecBuilder& builder, bool shared_expert) {
  const int count = builder.Count("expert_count", kMaxExperts);
  Moe moe;
  moe.used = builder.Count("expert_used_count", std::min(count, kMaxExpertsUsed));
  moe.router = builder.Matrix("ffn_gate_inp", {kAbsent, count}, builder.Residual());
  for (const char* key : {"expert_weights_norm", "norm_top_k_prob"}) builder.RequireUsual(key, {true});
  const bool has_own_size = builder.HasSetting("expert_feed_forward_length");  // Mixtral's files lack it.
  moe.experts = ReadFeedForward(builder, has_own_size ? "expert_feed_forward_length" : "feed_forward_length",
                                "_exps", count);
  if (shared_expert) {
    moe.shared_router = builder.Matrix("ffn_gate_inp_shexp", {kAbsent, 1}, builder.Residual());
    moe.shared = ReadFeedForward(builder, "expert_shared_feed_forward_length", "_shexp", 1);
  }
  return moe;
}

void AddTransformerLayers(SpecBuilder& builder, const AttentionStyle& style, bool experts) {
  const Rope rope = ReadRope(builder, style);
  for (int index = 0; index < builder.layers() && builder.ok(); ++index) {
    builder.EnterLayer(index);
    Layer layer;
    layer.mixer_norm = builder.Norm("attn_norm", builder.Residual().width);
    layer.mixer = ReadAttention(builder, style, rope);
    layer.ffn_norm = builder.Norm("ffn_norm", builder.Residual().width);
    if (experts) {
      layer.ffn = ReadMoe(builder, /*shared_expert=*/false);
    } else {
      layer.ffn = ReadMlp(builder);
    }
    builder.AddLayer(layer);
  }
}

}  // namespace tandem
