#include "models/families/unimplemented.h"

#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "models/quoted.h"

namespace tandem {

void RefuseWhatIsNotImplemented(SpecBuilder& builder, const Family& family) {
  for (const char* key :
       {"final_logit_softcapping", "attn_logit_softcapping", "router_logit_softcapping",
        "attention.clamp_kqv", "attention.max_alibi_bias", "attention.shared_kv_layers",
        "embedding_length_per_layer_input", "attention.temperature_length", "attention.key_length_swa",
        "attention.value_length_swa", "rope.dimension_count_swa", "rope.freq_base_swa", "rope.scaling.alpha",
        "swiglu_clamp_exp", "swiglu_clamp_shexp"}) {
    if (!family.Follows(key)) builder.RequireUsual(key, {0.0});
  }
  // For these, 0 stands for absent. The gating function 1 is the softmax.
  for (const char* key :
       {"embedding_scale", "residual_scale", "logit_scale", "attention.output_scale", "attention.value_scale",
        "expert_weights_scale", "expert_gating_func", "expert_group_count"}) {
    if (!family.Follows(key)) builder.RequireUsual(key, {0.0, 1.0});
  }
  builder.RequireUsual("attention.causal", {true});
  builder.RequireUsual("use_parallel_residual", {false});
  const std::string activation = builder.Text("hidden_activation", std::string(family.activations[0]));
  if (!absl::c_linear_search(family.activations, activation)) builder.RequireUsual("hidden_activation", {});

  constexpr int kLongest = 1 << 30;
  const int window = builder.CountOrZero("attention.sliding_window", kLongest);
  if (window > 0 && !family.Follows("attention.sliding_window"))
    builder.LimitContext(window, "its sliding window (attention.sliding_window)");
}

void RefuseWhatIsNotImplemented(ConfigTranslator& json) {
  const JsonView& text = json.text();
  const Family& family = *json.config().family;
  for (const char* key : {"hidden_act", "hidden_activation", "output_gate_type"}) {
    const std::string name = text[key].Text().value_or(std::string(family.activations[0]));
    if (!absl::c_linear_search(family.activations, name))
      json.Refuse(absl::StrCat("the ", key, " ", Quoted(name)));
  }
  constexpr std::pair<const char*, double> kNeutral[] = {{"final_logit_softcapping", 0},
                                                         {"attn_logit_softcapping", 0},
                                                         {"clip_qkv", 0},
                                                         {"swiglu_limit", 0},
                                                         {"attention_chunk_size", 0},
                                                         {"query_pre_attn_scalar", 0},
                                                         {"attention_multiplier", 0},
                                                         {"embedding_multiplier", 1},
                                                         {"residual_multiplier", 1},
                                                         {"logits_scaling", 1},
                                                         {"logit_scale", 1},
                                                         {"routed_scaling_factor", 1}};
  for (const auto& [key, neutral] : kNeutral) {
    if (!family.Follows(key) && !text[key].IsNull() && text[key].Real() != neutral)
      json.Refuse(absl::StrCat(key, " set"));
  }
  if (text["is_causal"].Bool() == false) json.Refuse("is_causal set to false");
  // With "vision", only images are seen both ways.
  if (const JsonView both = text["use_bidirectional_attention"]; both.Bool() == true || both.Text() == "all")
    json.Refuse("use_bidirectional_attention set");
  if (!text["per_layer_config"].Members().empty() && !family.sizes_per_layer)
    json.Refuse("a per_layer_config");
  for (const JsonView& item : text["layer_types"].Items()) {
    const std::string kind = item.Text().value_or("");
    if (kind != "full_attention" && kind != "sliding_attention" && kind != "linear_attention")
      json.Refuse("layer_types that include " + Quoted(kind));
  }
  if (!json.has_experts()) return;
  if (text["norm_topk_prob"].Bool() == false) json.Refuse("norm_topk_prob set to false");
  if (!text["mlp_only_layers"].Items().empty() || json.Size(text, "decoder_sparse_step", 1) != 1)
    json.Refuse("layers without experts (mlp_only_layers, decoder_sparse_step)");
}

}  // namespace tandem
