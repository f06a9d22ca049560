#include "models/families/gemma.h"

#include <cmath>

#include "models/quoted.h"

namespace tandem {

Family GemmaFamily() {
  Family family;
  family.attention.qk_norm = true;
  family.attention.scales_scores = true;
  family.attention.rope_base = 1e6;
  family.follows = {"attention.sliding_window", "rope.freq_base_swa", "final_logit_softcapping"};
  family.activations = {"gelu_pytorch_tanh", "gelu_new"};
  // Temperature, top-k and top-p.
  family.sampling = [](const Metadata&) { return FamilySampling{"Gemma", {1.0, 64, 0.95}, {1.0, 64, 0.95}}; };
  family.translate_layer = TranslateGemmaLayer;
  family.hf_ranked_merges = true;
  return family;
}

void ReadGemmaEnds(SpecBuilder& builder) {
  ModelSpec& spec = builder.spec();
  spec.embedding_scale = std::sqrt(static_cast<float>(spec.width));
  ReadLogitCap(builder);
}

Layer ReadGemmaNorms(SpecBuilder& builder) {
  const int width = builder.Residual().width;
  Layer layer;
  layer.mixer_norm = builder.Norm("attn_norm", width);
  layer.mixer_out_norm = builder.Norm("post_attention_norm", width);
  layer.ffn_norm = builder.Norm("ffn_norm", width);
  layer.ffn_out_norm = builder.Norm("post_ffw_norm", width);
  return layer;
}

// Before Transformers 5, rope_scaling was that of the global layers, and the others' base had a key of its
// own.
void TranslateGemmaConfig(ConfigTranslator& json) {
  const JsonView& text = json.text();
  if (!text["final_logit_softcapping"].IsNull())
    json.Set("final_logit_softcapping", json.Positive(text, "final_logit_softcapping"));
  const JsonView local = text["rope_parameters"]["sliding_attention"];
  json.SetRope(local);
  if (json.RopeType() != "default")
    json.Refuse("the rope_type " + Quoted(json.RopeType()) + " in its sliding_attention layers");
  if (json.Positive(local, "partial_rotary_factor", 1) != 1)
    json.Refuse("a partial_rotary_factor in its sliding_attention layers");
  json.Set("rope.freq_base_swa",
           json.Positive(local, "rope_theta", json.Positive(text, "rope_local_base_freq", 1e4)));

  const JsonView global = text["rope_parameters"]["full_attention"];
  json.SetRope(text["rope_scaling"].Or(global));
  json.Set("rope.freq_base", json.Positive(global, "rope_theta", json.RopeSetting("rope_theta", 1e6)));
  for (const auto& [key, value] : text["rope_parameters"].Members()) {
    if (!value.IsObject() && !value.IsNull()) json.Refuse("rope_parameters that are for no kind of layer");
  }
}

void TranslateGemmaLayer(TensorTranslator& layer) {
  layer.RenameNorm("input_layernorm.weight", "attn_norm.weight");
  layer.RenameAttention();
  layer.RenameNorm("post_attention_layernorm.weight", "post_attention_norm.weight");
  layer.RenameNorm("pre_feedforward_layernorm.weight", "ffn_norm.weight");
  layer.RenameFeedForward();
  layer.RenameNorm("post_feedforward_layernorm.weight", "post_ffw_norm.weight");
}

void ListGemmaNorms(ShapeLister& shapes) {
  for (const char* name :
       {"attn_norm.weight", "post_attention_norm.weight", "ffn_norm.weight", "post_ffw_norm.weight"})
    shapes.Floats(name, shapes.width());
}

void ListGemmaLayer(ShapeLister& shapes, int64_t /*layer*/) {
  ListGemmaNorms(shapes);
  shapes.AddAttention();
  shapes.AddFeedForward();
}

}  // namespace tandem
