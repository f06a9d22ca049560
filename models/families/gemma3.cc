// Gemma 3.
#include <cmath>

#include "models/families/gemma.h"
#include "models/formats/gguf_dialects.h"

namespace tandem {
namespace {

void AddGemma3Layers(SpecBuilder& builder, const AttentionStyle& style, bool /*experts*/) {
  constexpr int kLayersOf27B = 62;  // Its scores have another scale, which llama.cpp's files do not state.
  ReadGemmaEnds(builder);
  const Rope global = ReadRope(builder, style);
  const Rope local = ReadLocalRope(builder);
  for (int index = 0; index < builder.layers() && builder.ok(); ++index) {
    builder.EnterLayer(index);
    Layer layer = ReadGemmaNorms(builder);
    const int window = ReadWindow(builder, kGemmaPeriod);
    Attention attention = ReadAttention(builder, style, window > 0 ? local : global, window);
    const int heads = builder.spec().axes[attention.heads].units;
    const int scalar =
        builder.layers() == kLayersOf27B ? builder.Residual().width / heads : attention.head_dim;
    attention.score_scale = static_cast<float>(builder.Positive("attention.scale", 1 / std::sqrt(scalar)));
    layer.mixer = attention;
    Mlp mlp = ReadMlp(builder);
    mlp.activation = Input::kGeGlu;
    layer.ffn = mlp;
    builder.AddLayer(layer);
  }
}

template <typename List>
void KeepFirstTokens(Metadata& metadata, const char* key, const absl::StatusOr<const List*>& list,
                     size_t count) {
  if (list.ok() && (*list)->size() > count)
    metadata.Set(key, List((*list)->begin(), (*list)->begin() + count));
}

// Ollama's files leave out what its own code assumes. Those from 4B up have the vision tower's settings.
void AdoptGemma3Dialect(Checkpoint& model) {
  Metadata& metadata = model.metadata;
  const bool is_large = metadata.Has("gemma3.vision.block_count") ||
                        metadata.Has("gemma3.mm.tokens_per_image") ||
                        (!metadata.Has("gemma3.attention.layer_norm_rms_epsilon") &&
                         metadata.Int("gemma3.context_length").value_or(0) >= 131072);
  if (is_large) SetIfAbsent(metadata, "rope.scaling.factor", 8.0);
  if (is_large) SetIfAbsent(metadata, "rope.scaling.type", std::string("linear"));
  // Its 1B has a cap that the model has not, and that its own code takes away.
  if (!is_large && metadata.Has("tokenizer.ggml.add_padding_token"))
    metadata.Erase("gemma3.final_logit_softcapping");
  SetIfAbsent(metadata, "attention.layer_norm_rms_epsilon", 1e-6);
  if (!metadata.Has("tokenizer.ggml.add_space_prefix"))
    metadata.Set("tokenizer.ggml.add_space_prefix", false);

  // The token that stands for an image may lie past the embedding.
  const Tensor* embedding = model.Find("token_embd.weight");
  const auto tokens = metadata.Strings("tokenizer.ggml.tokens");
  if (embedding == nullptr || !tokens.ok()) return;
  const auto rows = static_cast<size_t>(embedding->rows);
  if ((*tokens)->size() <= rows || (**tokens)[rows] != "<image_soft_token>") return;
  KeepFirstTokens(metadata, "tokenizer.ggml.tokens", tokens, rows);
  KeepFirstTokens(metadata, "tokenizer.ggml.scores", metadata.Floats("tokenizer.ggml.scores"), rows);
  KeepFirstTokens(metadata, "tokenizer.ggml.token_type", metadata.Ints("tokenizer.ggml.token_type"), rows);
}

void TranslateGemma3Config(ConfigTranslator& json) {
  TranslateGemmaConfig(json);
  if (json.RopeSetting("partial_rotary_factor", 1) != 1) json.Refuse("a partial_rotary_factor");
  // Transformers applies it to the model alone, and passes over it beside a vision tower.
  if (json.is_wrapped() && !json.text()["final_logit_softcapping"].IsNull())
    json.Refuse("a final_logit_softcapping in its text_config");
  json.TranslateRopeScaling();
  json.TranslateWindows(kGemmaPeriod);
  json.TranslateFeedForward();
  json.Set("attention.scale", 1 / std::sqrt(json.Positive(json.text(), "query_pre_attn_scalar")));
}

}  // namespace

Family Gemma3Family() {
  HfName name = {"Gemma 3", "Gemma3For", "gemma3", /*default_head_size=*/256};
  name.defaults = R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
      "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096,
      "max_position_embeddings": 131072, "query_pre_attn_scalar": 256, "tie_word_embeddings": true})";
  Family family = GemmaFamily();
  family.architectures = {{"gemma3", /*experts=*/false, {name}}};
  family.add_layers = AddGemma3Layers;
  family.follows.emplace_back("query_pre_attn_scalar");
  family.adopt_dialect = AdoptGemma3Dialect;
  family.translate_config = TranslateGemma3Config;
  family.list_layer = ListGemmaLayer;
  family.hf_norms_less_one = true;
  return family;
}

}  // namespace tandem
