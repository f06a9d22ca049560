// All that is particular to a family of models. Each has one file in this folder, and no other code asks
// for an architecture by name.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "models/families/blocks.h"
#include "models/families/sampling.h"
#include "models/formats/hf_config.h"
#include "models/formats/hf_shapes.h"
#include "models/formats/hf_tensors.h"

namespace tandem {

// What a config.json may call an architecture.
struct HfName {
  const char* title;  // For messages.
  const char* class_prefix;
  const char* model_type;
  int64_t default_head_size = 0;   // 0: the width over the heads.
  bool slides_by_default = false;  // Its sliding_window counts even without use_sliding_window.
  int64_t default_window = 0;
  double default_eps = 1e-6;
  double default_rope_base = 1e4;
  const char* defaults = "{}";  // As JSON: what Transformers takes for other settings that a file leaves out.
};

struct Architecture {
  const char* name;  // In a GGUF file. Two may share it, if only one has experts.
  bool experts;
  std::vector<HfName> hf_names;
};

// The defaults are those of a plain transformer.
struct Family {
  std::vector<Architecture> architectures;
  AttentionStyle attention;
  void (*add_layers)(SpecBuilder&, const AttentionStyle&, bool experts) = AddTransformerLayers;

  // Of the settings that unimplemented.cc refuses, those that the family follows, by their names in either
  // source; and the names of its activation.
  std::vector<std::string_view> follows;
  std::vector<std::string_view> activations = {"silu", "swish", "swiglu"};
  bool Follows(std::string_view key) const {
    return std::find(follows.begin(), follows.end(), key) != follows.end();
  }

  bool sizes_per_layer = false;  // Its layers may differ in their numbers of heads and channels.
  bool has_mtp = false;  // Its files may have a block for multi-token prediction that add_layers reads.

  // The tokenizer.ggml.pre of files that say "default", as Ollama's may. Null if there is no telling.
  const char* pre_tokenizer = nullptr;

  // What Ollama's files call the architecture, if that differs, and what else gguf_dialects.h leaves to do.
  const char* ollama_name = nullptr;
  void (*adopt_dialect)(Checkpoint&) = [](Checkpoint&) {};

  // What its model cards recommend.
  FamilySampling (*sampling)(const Metadata&) = [](const Metadata&) { return FamilySampling(); };

  // For a Hugging Face folder: its config.json as GGUF settings, one layer's tensors under GGUF's names, and
  // the shapes of those tensors from the settings alone.
  void (*translate_config)(ConfigTranslator&) = TranslateTransformerConfig;
  void (*translate_layer)(TensorTranslator&) = TranslateTransformerLayer;
  void (*list_layer)(ShapeLister&, int64_t layer) = ListTransformerLayer;
  // The same for tensors outside the layers, besides the embedding and the head.
  void (*translate_rest)(TensorTranslator&) = [](TensorTranslator&) {};
  void (*list_rest)(ShapeLister&) = [](ShapeLister&) {};
  // Where a layer's experts are. Null if translate_layer takes them.
  const char* hf_experts = "mlp.experts.";
  bool hf_ranked_merges = false;    // Its SentencePiece tokenizer is kept as merges, not as scores.
  bool hf_norms_less_one = false;   // The folder stores a norm's weight w as w - 1,
  bool hf_last_norm_as_is = false;  // except for the last.
  // A class that puts a vision tower beside the language model, of any family, that its text_config names.
  std::optional<HfName> hf_wrapper;
};

const std::vector<Family>& Families();

struct FoundArchitecture {
  const Family* family = nullptr;
  const Architecture* architecture = nullptr;
};

// Both are null if tandem does not know it.
FoundArchitecture FindArchitecture(const Metadata& metadata);

}  // namespace tandem
