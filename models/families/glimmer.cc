// Muse Glimmer: Gemma's four norms around gated attention. Only its windowed layers have RoPE.
#include <vector>

#include "absl/strings/str_cat.h"
#include "models/families/gemma.h"

namespace tandem {
namespace {

constexpr int kGlimmerPeriod = 4;
constexpr double kGlimmerOutNormEps = 1e-8;  // No GGUF key states it.

void AddGlimmerLayers(SpecBuilder& builder, const AttentionStyle& style, bool /*experts*/) {
  ModelSpec& spec = builder.spec();
  spec.norms_embedding = true;
  spec.out_norm_eps = static_cast<float>(kGlimmerOutNormEps);
  spec.logit_scale = static_cast<float>(builder.Positive("logit_scale"));
  ReadLogitCap(builder);
  builder.Count("attention.sliding_window", 1 << 30);  // It must have one.
  builder.RequireUsual("rope.freq_base_swa", {0.0, builder.Positive("rope.freq_base", style.rope_base)});
  builder.RequireUsual("attention.rope_pattern", {});
  const Rope rope = ReadRope(builder, style);
  for (int index = 0; index < builder.layers() && builder.ok(); ++index) {
    builder.EnterLayer(index);
    Layer layer = ReadGemmaNorms(builder);
    const int window = ReadWindow(builder, kGlimmerPeriod);
    layer.mixer = ReadAttention(builder, style, window > 0 ? rope : Rope(), window);
    layer.ffn = ReadMlp(builder);
    builder.AddLayer(layer);
  }
}

// Without a list, Transformers counts the global layers, and those that do not rotate, from the last.
void TranslateGlimmerWindows(ConfigTranslator& json, double base) {
  std::vector<int64_t> slides = json.TranslateWindows(kGlimmerPeriod);
  const bool is_listed = !json.text()["layer_types"].Items().empty();
  const std::vector<JsonView> bases = json.text()["layer_rope_theta"].Items();
  for (size_t i = 0; i < slides.size(); ++i) {
    const bool is_local = (slides.size() - 1 - i) % kGlimmerPeriod != 0;
    if (!is_listed) slides[i] = static_cast<int64_t>(is_local);
    const double wanted = slides[i] == 1 ? base : 0;
    if (bases.empty() ? is_local != (slides[i] == 1) : i >= bases.size() || bases[i].Real() != wanted)
      json.Refuse(
          "a layer_rope_theta other than rope_theta in its sliding_attention layers and 0 in the rest");
  }
  json.Set("attention.sliding_window_pattern", slides);
}

void TranslateGlimmerConfig(ConfigTranslator& json) {
  const JsonView& text = json.text();
  TranslateGlimmerWindows(json, json.TranslateRopeBase());
  json.TranslateRopeScaling();
  json.TranslateFeedForward();
  json.Set("logit_scale", json.Positive(text, "output_multiplier", 0.19611613513818404));
  json.Set("final_logit_softcapping", json.Positive(text, "final_logit_softcapping", 20));
  json.config().query_gain = static_cast<float>(json.Positive(text, "qk_scale_factor", 3.87));
  if (json.Positive(text, "post_norm_eps", kGlimmerOutNormEps) != kGlimmerOutNormEps)
    json.Refuse(absl::StrCat("a post_norm_eps other than ", kGlimmerOutNormEps));
}

}  // namespace

Family GlimmerFamily() {
  HfName name = {"Muse Glimmer", "MuseGlimmerForConditionalGeneration", "muse_glimmer",
                 /*default_head_size=*/128};
  name.default_eps = 1e-5;
  name.defaults = R"({"vocab_size": 202048, "hidden_size": 6656, "intermediate_size": 19968,
      "num_hidden_layers": 52, "num_attention_heads": 32, "num_key_value_heads": 2, "sliding_window": 2048,
      "max_position_embeddings": 131072, "tie_word_embeddings": false})";
  Family family;
  family.architectures = {{"muse-glimmer", /*experts=*/false, {name}}};
  family.attention.adjacent_rope = true;
  family.attention.qk_norm = true;
  family.attention.gated = true;
  family.attention.gates_apart = true;
  family.add_layers = AddGlimmerLayers;
  family.follows = {"attention.sliding_window", "rope.freq_base_swa", "logit_scale",
                    "final_logit_softcapping"};
  family.pre_tokenizer = "llama4";
  // Temperature, top-k and top-p.
  family.sampling = [](const Metadata&) {
    return FamilySampling{"Muse Glimmer", {1.0, 64, 0.95}, {1.0, 64, 0.95}};
  };
  family.translate_config = TranslateGlimmerConfig;
  family.translate_layer = TranslateGemmaLayer;
  family.list_layer = ListGemmaLayer;
  family.hf_norms_less_one = true;
  family.hf_last_norm_as_is = true;
  return family;
}

}  // namespace tandem
