// Gemma 4. Its global layers have heads of their own size, and may take their keys for values. The 26B has
// experts beside each dense block. E2B and E4B give each layer an input of its own, and their later layers
// read the keys and values of earlier ones.
#include <cmath>
#include <map>
#include <utility>

#include "absl/strings/numbers.h"
#include "models/families/gemma.h"
#include "models/formats/gguf_dialects.h"
#include "models/formats/tensor_views.h"
#include "models/quoted.h"

namespace tandem {
namespace {

constexpr char kLayerInputKey[] = "embedding_length_per_layer_input";
constexpr char kSharedKvKey[] = "attention.shared_kv_layers";
constexpr char kWindowPatternKey[] = "attention.sliding_window_pattern";
constexpr const char* kGemma4MoeNorms[][2] = {
    {"pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight"},
    {"post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight"},
    {"post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight"},
    {"router.scale", "ffn_gate_inp.scale"}};

Attention ReadSharingAttention(SpecBuilder& builder, int source) {
  Attention attention = std::get<Attention>(builder.spec().layers[source].mixer);
  attention.kv_source = source;
  const Extent queries = {attention.heads, attention.head_dim};
  attention.q = builder.Matrix("attn_q", queries, builder.Residual());
  attention.q_bias = kAbsent;
  attention.q_norm = builder.Norm("attn_q_norm", attention.head_dim);
  attention.out = builder.Matrix("attn_output", builder.Residual(), queries);
  for (const char* name : {"attn_k.weight", "attn_v.weight", "attn_k_norm.weight"}) builder.Ignore(name);
  return attention;
}

DenseAndMoe ReadGemma4Experts(SpecBuilder& builder, const Mlp& dense) {
  const int width = builder.Residual().width;
  DenseAndMoe both;
  both.dense = dense;
  both.dense_out_norm = builder.Norm("post_ffw_norm_1", width);
  both.moe_norm = builder.Norm("pre_ffw_norm_2", width);
  both.moe_out_norm = builder.Norm("post_ffw_norm_2", width);
  Moe& moe = both.moe = ReadMoe(builder, /*shared_expert=*/false);
  moe.experts.activation = Input::kGeGlu;
  moe.expert_scales =
      builder.Vector("ffn_down_exps.scale", {kAbsent, builder.Count("expert_count", 1 << 30)});
  if (const Tensor* scale = builder.Find("ffn_gate_inp.scale", 1, 1, width)) {
    builder.Require(!IsQuantized(scale->type), "its 'ffn_gate_inp.scale' is quantised");
    const float root = std::sqrt(static_cast<float>(width));
    moe.router_norm = builder.Adopt(
        {ToFloat(*scale, [root](float w) { return w / root; }), {kAbsent, 1}, builder.Residual()});
  }
  return both;
}

// One for each layer, with what the model's top level has of it. None if the model has no such inputs.
std::vector<LayerInput> ReadLayerInputs(SpecBuilder& builder) {
  const int size = builder.CountOrZero(kLayerInputKey, 1 << 16);
  if (size == 0) return {};
  ModelSpec& spec = builder.spec();
  const int64_t all = int64_t{size} * builder.layers();
  const Tensor* projection = builder.Find("per_layer_model_proj.weight", 1, all, spec.width);
  const Tensor* table = builder.FindEmbedding("per_layer_token_embd.weight", all);
  if (!builder.ok()) return {};
  spec.layer_embedding = *table;
  spec.layer_embedding_scale = std::sqrt(static_cast<float>(size));
  LayerInput input;
  input.norm = builder.Norm("per_layer_proj_norm", size);
  input.blend = builder.Constants("layer_input_blend", {std::sqrt(0.5F)});
  std::vector<LayerInput> inputs;
  for (int64_t first = 0; first < all; first += size) {
    Tensor rows = PickRows(*projection, size, [first](int64_t row) { return first + row; });
    input.from_embedding =
        builder.Adopt({std::move(rows), {kAbsent, size}, builder.Residual(), /*is_matrix=*/true});
    inputs.push_back(input);
  }
  return inputs;
}

void AddGemma4Layers(SpecBuilder& builder, const AttentionStyle& style, bool experts) {
  ReadGemmaEnds(builder);
  builder.RequireUsual("attention.scale", {1.0});
  builder.Require(builder.HasTensor("rope_freqs.weight"), "its tensor 'rope_freqs.weight' is missing");
  builder.Count("attention.sliding_window", 1 << 30);  // It must have one.
  const Rope global = ReadRope(builder, style);
  const Rope local = ReadLocalRope(builder);
  const std::vector<LayerInput> inputs = ReadLayerInputs(builder);
  const int first_sharing = builder.layers() - builder.CountOrZero(kSharedKvKey, builder.layers());
  std::map<bool, int> sources;  // The last layer with keys of its own, by whether it has a window.
  for (int index = 0; index < builder.layers() && builder.ok(); ++index) {
    builder.EnterLayer(index);
    Layer layer = ReadGemmaNorms(builder);
    const int window = ReadWindow(builder, kGemmaPeriod);
    if (index < first_sharing) {
      Attention attention = ReadAttention(builder, style, window > 0 ? local : global, window);
      builder.Require(window == 0 || attention.v != kAbsent, "a windowed layer lacks 'attn_v.weight'");
      attention.norms_values = true;
      layer.mixer = attention;
      sources[window > 0] = index;
    } else if (const auto source = sources.find(window > 0); source != sources.end()) {
      layer.mixer = ReadSharingAttention(builder, source->second);
    } else {
      builder.Require(false, "its 'attention.shared_kv_layers' leaves a layer none of its kind to read");
    }

    Mlp dense = ReadFeedForward(builder, "feed_forward_length", "", 1);
    dense.activation = Input::kGeGlu;
    layer.ffn = dense;
    if (experts) layer.ffn = ReadGemma4Experts(builder, dense);
    if (!inputs.empty()) {
      const Extent size = builder.spec().weights[inputs[index].from_embedding].rows;
      LayerInput& input = layer.input.emplace(inputs[index]);
      input.gate = builder.Matrix("inp_gate", size, builder.Residual());
      input.out = builder.Matrix("proj", builder.Residual(), size);
      input.out_norm = builder.Norm("post_norm", builder.Residual().width);
    }
    if (builder.HasTensor("layer_output_scale.weight")) layer.scale = builder.Norm("layer_output_scale", 1);
    builder.AddLayer(layer);
  }
}

// Ollama's files call the tokenizer SentencePiece, but have its merges.
void AdoptGemma4Dialect(Checkpoint& model) {
  if (model.metadata.Has("tokenizer.ggml.merges") &&
      model.metadata.String("tokenizer.ggml.model").value_or("") == "llama")
    model.metadata.Set("tokenizer.ggml.model", std::string("gemma4"));
  RenameInLayers(model.tensors, "ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale");
}

// Of global layers: the heads' length, and the number of KV heads. Transformers now saves them for each
// layer.
std::pair<int64_t, int64_t> GlobalHeads(ConfigTranslator& json, const std::vector<int64_t>& slides) {
  const JsonView& text = json.text();
  const std::pair usual(json.config().head_size, json.config().Setting("attention.head_count_kv"));
  if (text["per_layer_config"].IsNull()) {
    return {json.Size(text, "global_head_dim", 512),
            text["attention_k_eq_v"].Bool() == true
                ? json.Size(text, "num_global_key_value_heads", usual.second)
                : usual.second};
  }
  std::vector<std::pair<int64_t, int64_t>> heads(slides.size(), usual);
  for (const auto& [number, own] : text["per_layer_config"].Members()) {
    for (const auto& [key, value] : own.Members()) {
      if (key != "head_dim" && key != "num_key_value_heads")
        json.Refuse(Quoted(key) + " in its per_layer_config");
    }
    if (size_t layer = 0; absl::SimpleAtoi(number, &layer) && layer < heads.size())
      heads[layer] = {json.Size(own, "head_dim", usual.first),
                      json.Size(own, "num_key_value_heads", usual.second)};
  }
  for (size_t layer = 0; layer < heads.size(); ++layer) {
    if (heads[layer] != (slides[layer] == 1 ? usual : heads.back()))
      json.Refuse("a per_layer_config in which layers of one kind differ");
  }
  return heads.back();
}

// A "proportional" RoPE turns only the first pairs, at the frequencies that they have in a whole head.
void TranslateGemma4Rope(ConfigTranslator& json, int64_t head_size) {
  constexpr int64_t kLargestHead = 1 << 16;
  constexpr float kStandsStill = 1e30F;
  const bool is_proportional = json.RopeType() == "proportional";
  if (!is_proportional && json.RopeType() != "default")
    json.Refuse("the rope_type " + Quoted(json.RopeType()));
  if (head_size % 2 != 0 || head_size > kLargestHead) return json.Refuse("such a global_head_dim");
  const double part = is_proportional ? json.Positive(json.Rope(), "partial_rotary_factor", 1) : 1;
  const double factor = is_proportional ? json.Positive(json.Rope(), "factor", 1) : 1;
  for (int64_t pair = 1; pair <= head_size / 2; ++pair) {
    const bool turns = 2 * static_cast<double>(pair) <= part * static_cast<double>(head_size);
    json.config().rope_divisors.push_back(turns ? static_cast<float>(factor) : kStandsStill);
  }
}

void TranslateGemma4Config(ConfigTranslator& json) {
  const JsonView& text = json.text();
  HfConfig& config = json.config();
  TranslateGemmaConfig(json);
  std::vector<int64_t> slides = json.TranslateWindows(kGemmaPeriod);
  slides.back() = 0;  // Transformers sees to that.
  json.Set(kWindowPatternKey, slides);
  const auto [global_size, global_kv_heads] = GlobalHeads(json, slides);
  TranslateGemma4Rope(json, global_size);
  for (const std::string key : {"attention.key_length", "attention.value_length", "rope.dimension_count"}) {
    json.Set(key.c_str(), global_size);
    json.Set((key + "_swa").c_str(), config.head_size);
  }
  for (const auto& [key, source] :
       {std::pair(kSharedKvKey, "num_kv_shared_layers"), {kLayerInputKey, "hidden_size_per_layer_input"}})
    json.Set(key, text[source].IsNull() || text[source].Int() == 0 ? int64_t{0} : json.Size(text, source));

  const int64_t first_sharing = config.Setting("block_count") - config.Setting(kSharedKvKey);
  const int64_t usual_channels = json.Size(text, "intermediate_size");
  const bool widens = text["use_double_wide_mlp"].Bool() == true;
  std::vector<int64_t> kv_heads;
  std::vector<int64_t> channels;
  for (int64_t layer = 0; layer < static_cast<int64_t>(slides.size()); ++layer) {
    kv_heads.push_back(slides[layer] == 1 ? config.Setting("attention.head_count_kv") : global_kv_heads);
    channels.push_back(widens && layer >= first_sharing ? 2 * usual_channels : usual_channels);
  }
  json.Set("attention.head_count_kv", std::move(kv_heads));
  json.Set("feed_forward_length", std::move(channels));
  config.global_values_are_keys = text["attention_k_eq_v"].Bool() == true;
  if (text["enable_moe_block"].Bool() != true) return;
  config.experts = json.Copy("expert_count", "num_experts");
  json.Copy("expert_used_count", "top_k_experts");
  json.Copy("expert_feed_forward_length",
            text["moe_intermediate_size"].IsNull() ? "expert_intermediate_size" : "moe_intermediate_size");
}

bool SharesKv(const HfConfig& config, int64_t layer) {
  return layer >= config.Setting("block_count") - config.Setting(kSharedKvKey);
}

bool ProjectsValues(const HfConfig& config, int64_t layer) {
  return config.Setting(kWindowPatternKey, layer) == 1 || !config.global_values_are_keys;
}

void TranslateGemma4Layer(TensorTranslator& layer) {
  // In GGUF, only the tensor's absence says that the keys serve as values.
  if (!SharesKv(layer.config(), layer.index())) {
    layer.ExpectPresence("self_attn.v_proj.weight", ProjectsValues(layer.config(), layer.index()),
                         "attention_k_eq_v");
  }
  TranslateGemmaLayer(layer);
  layer.Rename("layer_scalar", "layer_output_scale.weight");
  for (const auto& [source, target] : kGemma4MoeNorms) layer.Rename(source, target);
  layer.Rename("router.proj.weight", "ffn_gate_inp.weight",
               [](const Tensor& router) { return ToFloat(router); });
  layer.Rename("router.per_expert_scale", "ffn_down_exps.scale");
  layer.Rename("per_layer_input_gate.weight", "inp_gate.weight");
  layer.Rename("per_layer_projection.weight", "proj.weight");
  layer.Rename("post_per_layer_input_norm.weight", "post_norm.weight");
}

void TranslateGemma4Rest(TensorTranslator& model) {
  model.Rename("model.embed_tokens_per_layer.weight", "per_layer_token_embd.weight");
  model.Rename("model.per_layer_model_projection.weight", "per_layer_model_proj.weight");
  model.Rename("model.per_layer_projection_norm.weight", "per_layer_proj_norm.weight");
}

void ListGemma4Layer(ShapeLister& shapes, int64_t layer) {
  const HfConfig& config = shapes.config();
  const bool slides = config.Setting(kWindowPatternKey, layer) == 1;
  ListGemmaNorms(shapes);
  shapes.AddAttention(slides ? config.head_size : config.Setting("attention.key_length"),
                      SharesKv(config, layer) ? 0 : config.Setting("attention.head_count_kv", layer),
                      ProjectsValues(config, layer));
  shapes.AddMlp("", config.Setting("feed_forward_length", layer));
  shapes.Floats("layer_output_scale.weight", 1);
  if (config.experts > 0) {
    shapes.AddFeedForward();
    for (const auto& [source, target] : kGemma4MoeNorms) shapes.Floats(target, shapes.width());
    shapes.Floats("ffn_down_exps.scale", config.experts);
  }
  if (const int64_t size = config.Setting(kLayerInputKey)) {
    shapes.Matrix("inp_gate", size, shapes.width());
    shapes.Matrix("proj", shapes.width(), size);
    shapes.Floats("post_norm.weight", shapes.width());
  }
}

void ListGemma4Rest(ShapeLister& shapes) {
  const HfConfig& config = shapes.config();
  const int64_t size = config.Setting(kLayerInputKey);
  if (size == 0) return;
  shapes.Matrix("per_layer_token_embd", config.vocabulary, size * config.Setting("block_count"));
  shapes.Matrix("per_layer_model_proj", size * config.Setting("block_count"), shapes.width());
  shapes.Floats("per_layer_proj_norm.weight", size);
}

}  // namespace

Family Gemma4Family() {
  HfName name = {"Gemma 4", "Gemma4For", "gemma4", /*default_head_size=*/256};
  name.defaults =
      R"({"num_key_value_heads": 4, "tie_word_embeddings": true, "hidden_size_per_layer_input": 256,
      "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}})";
  HfName unified = {"Gemma 4 Unified", "Gemma4UnifiedFor", "gemma4_unified", /*default_head_size=*/256};
  unified.defaults = R"({"num_key_value_heads": 4, "tie_word_embeddings": true,
      "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}})";
  Family family = GemmaFamily();
  family.architectures = {{"gemma4", /*experts=*/false, {name, unified}}, {"gemma4", /*experts=*/true, {}}};
  family.attention.unscaled_scores = true;
  family.attention.values_may_be_keys = true;
  family.add_layers = AddGemma4Layers;
  family.follows.insert(family.follows.end(), {"attention.key_length_swa", "attention.value_length_swa",
                                               "rope.dimension_count_swa", kSharedKvKey, kLayerInputKey});
  family.sizes_per_layer = true;
  family.adopt_dialect = AdoptGemma4Dialect;
  family.translate_config = TranslateGemma4Config;
  family.translate_layer = TranslateGemma4Layer;
  family.translate_rest = TranslateGemma4Rest;
  family.list_layer = ListGemma4Layer;
  family.list_rest = ListGemma4Rest;
  family.hf_experts = "experts.";
  return family;
}

}  // namespace tandem
