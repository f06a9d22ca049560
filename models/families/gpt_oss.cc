// gpt-oss: experts with a clamped activation, attention with sinks, a window in every other layer, and biases
// throughout.
#include <utility>

#include "absl/strings/str_cat.h"
#include "models/families/family.h"
#include "models/formats/gguf_dialects.h"
#include "models/formats/tensor_views.h"

namespace tandem {
namespace {

constexpr int kGptOssPeriod = 2;

void AddGptOssLayers(SpecBuilder& builder, const AttentionStyle& style, bool /*experts*/) {
  builder.Count("attention.sliding_window", 1 << 30);  // It must have one.
  const Rope rope = ReadRope(builder, style);
  for (int index = 0; index < builder.layers() && builder.ok(); ++index) {
    builder.EnterLayer(index);
    Layer layer;
    layer.mixer_norm = builder.Norm("attn_norm", builder.Residual().width);
    Attention attention = ReadAttention(builder, style, rope, ReadWindow(builder, kGptOssPeriod));
    attention.sinks = builder.Vector("attn_sinks.weight", {attention.heads, 1});
    attention.out_bias = builder.Vector("attn_output.bias", builder.Residual());
    layer.mixer = attention;

    layer.ffn_norm = builder.Norm("post_attention_norm", builder.Residual().width);
    Moe moe = ReadMoe(builder, /*shared_expert=*/false);
    if (!builder.ok()) return;
    const Extent experts = builder.spec().weights[moe.router].rows;
    const Extent channels = builder.spec().weights[moe.experts.gate].rows;
    moe.experts.activation = Input::kClampedSwiGlu;
    moe.router_bias = builder.Vector("ffn_gate_inp.bias", experts);
    moe.gate_bias = builder.Table("ffn_gate_exps.bias", experts, channels);
    moe.up_bias = builder.Table("ffn_up_exps.bias", experts, channels);
    moe.down_bias = builder.Table("ffn_down_exps.bias", experts, builder.Residual());
    layer.ffn = moe;
    builder.AddLayer(layer);
  }
}

// Ollama's files name neither the kind of scaling nor the experts' size.
void AdoptGptOssDialect(Checkpoint& model) {
  if (model.metadata.Has("gpt-oss.rope.scaling.factor"))
    SetIfAbsent(model.metadata, "rope.scaling.type", std::string("yarn"));
  if (const Tensor* gate = model.Find("blk.0.ffn_gate_exps.weight"))
    SetIfAbsent(model.metadata, "expert_feed_forward_length", gate->rows);
  RenameInLayers(model.tensors, "attn_out.weight", "attn_output.weight");
  RenameInLayers(model.tensors, "attn_out.bias", "attn_output.bias");
  RenameInLayers(model.tensors, "attn_sinks", "attn_sinks.weight");
  RenameInLayers(model.tensors, "ffn_norm.weight", "post_attention_norm.weight");
}

void TranslateGptOssConfig(ConfigTranslator& json) {
  for (const auto& [key, usual] : {std::pair("swiglu_limit", 7.0), {"swiglu_alpha", 1.702}}) {
    if (json.Positive(json.text(), key, usual) != usual)
      json.Refuse(absl::StrCat("a ", key, " other than ", usual));
  }
  if (json.text()["attention_bias"].Bool() == false) json.Refuse("attention_bias set to false");
  json.TranslateRopeBase();
  json.TranslateRopeScaling();
  json.TranslateWindows(kGptOssPeriod);
  json.TranslateFeedForward(/*expert_size_key=*/"intermediate_size");
  json.Copy("feed_forward_length", "intermediate_size");
}

// The gate's and the up matrix's channels take turns. Experts in floats are stored transposed.
void TranslateGptOssLayer(TensorTranslator& layer) {
  const auto floats = [](const Tensor& tensor) { return ToFloat(tensor); };
  const auto upright = [](const Tensor& tensor) {
    return IsQuantized(tensor.type) ? tensor : Transpose(tensor);
  };
  layer.RenameNorm("input_layernorm.weight", "attn_norm.weight");
  layer.RenameAttention();
  layer.Rename("self_attn.o_proj.bias", "attn_output.bias");
  layer.Rename("self_attn.sinks", "attn_sinks.weight");
  layer.RenameNorm("post_attention_layernorm.weight", "post_attention_norm.weight");
  layer.Rename("mlp.router.weight", "ffn_gate_inp.weight", floats);
  layer.Rename("mlp.router.bias", "ffn_gate_inp.bias");
  layer.Rename("mlp.experts.down_proj", "ffn_down_exps.weight", upright);
  layer.Rename("mlp.experts.down_proj_bias", "ffn_down_exps.bias", floats);
  const std::optional<Tensor> weights = layer.Take("mlp.experts.gate_up_proj");
  const std::optional<Tensor> biases = layer.Take("mlp.experts.gate_up_proj_bias");
  if (!weights || !biases) return;
  const Tensor both = upright(*weights);
  if (!layer.Expect(both.rows % 2 == 0, both) || !layer.Expect(biases->cols % 2 == 0, *biases)) return;
  for (const int64_t odd : {0, 1}) {
    const IndexMap source = [odd](int64_t channel) { return 2 * channel + odd; };
    layer.Put(odd == 0 ? "ffn_gate_exps.weight" : "ffn_up_exps.weight",
              PickRows(both, both.rows / 2, source));
    const Tensor by_channel = PickRows(Transpose(*biases), biases->cols / 2, source);
    layer.Put(odd == 0 ? "ffn_gate_exps.bias" : "ffn_up_exps.bias", ToFloat(Transpose(by_channel)));
  }
}

void ListGptOssLayer(ShapeLister& shapes, int64_t /*layer*/) {
  const HfConfig& config = shapes.config();
  for (const char* name : {"attn_norm.weight", "attn_output.bias", "post_attention_norm.weight"})
    shapes.Floats(name, shapes.width());
  shapes.AddAttention();
  shapes.Floats("attn_sinks.weight", config.Setting("attention.head_count"));
  shapes.AddFeedForward();
  shapes.Floats("ffn_gate_inp.bias", config.experts);
  for (const char* name : {"ffn_gate_exps.bias", "ffn_up_exps.bias"})
    shapes.Floats(name, config.Setting("expert_feed_forward_length"), config.experts);
  shapes.Floats("ffn_down_exps.bias", shapes.width(), config.experts);
}

}  // namespace

Family GptOssFamily() {
  HfName name = {"gpt-oss", "GptOssFor", "gpt_oss", /*default_head_size=*/64};
  name.default_eps = 1e-5;
  name.default_rope_base = 150000;
  name.defaults = R"({"num_key_value_heads": 8, "sliding_window": 128, "rope_parameters":
      {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}})";
  Family family;
  family.architectures = {{"gpt-oss", /*experts=*/true, {name}}};
  family.attention.qkv_biases = true;
  family.attention.rounds_yarn = false;
  family.attention.rope_base = name.default_rope_base;
  family.add_layers = AddGptOssLayers;
  family.follows = {"attention.sliding_window", "swiglu_limit", "mxfp4"};
  family.pre_tokenizer = "gpt-4o";
  family.ollama_name = "gptoss";
  family.adopt_dialect = AdoptGptOssDialect;
  // Temperature, top-k and top-p.
  family.sampling = [](const Metadata&) { return FamilySampling{"gpt-oss", {1.0, 0, 1.0}, {1.0, 0, 1.0}}; };
  family.translate_config = TranslateGptOssConfig;
  family.translate_layer = TranslateGptOssLayer;
  family.list_layer = ListGptOssLayer;
  family.hf_experts = nullptr;
  return family;
}

}  // namespace tandem
