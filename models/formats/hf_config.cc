#include "models/formats/hf_config.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status.h"
#include "models/families/family.h"
#include "models/families/unimplemented.h"
#include "models/formats/hf_sampling.h"
#include "models/formats/json.h"
#include "models/formats/messages.h"

namespace tandem {

ConfigTranslator::ConfigTranslator(std::string path, const JsonView& root, const Family& family,
                                   const Architecture& architecture, const HfName& name)
    : path_(std::move(path)),
      root_(root),
      text_(root["text_config"].Or(root).WithDefaults(name.defaults)),
      rope_(text_["rope_scaling"].Or(text_["rope_parameters"])),
      name_(name),
      has_experts_(architecture.experts) {
  config_.family = &family;
  config_.architecture = architecture.name;
}

absl::StatusOr<HfConfig> ConfigTranslator::Translate() && {
  config_.tied_head = root_["tie_word_embeddings"].Or(text_["tie_word_embeddings"]).Bool();
  config_.metadata.Set("general.architecture", config_.architecture);
  config_.vocabulary = text_["vocab_size"].Or(root_["vocab_size"]).Int().value_or(0);
  const JsonView quantization = root_["quantization_config"].Or(text_["quantization_config"]);
  config_.mxfp4_experts = quantization["quant_method"].Text() == "mxfp4" && config_.family->Follows("mxfp4");
  if (!quantization.IsNull() && !config_.mxfp4_experts) {
    Refuse("a quantization_config", "use the unquantised model or a GGUF file");
  }
  RefuseWhatIsNotImplemented(*this);
  Copy("block_count", "num_hidden_layers");
  TranslateAttention();
  config_.family->translate_config(*this);
  RETURN_IF_ERROR(status_);
  return std::move(config_);
}

void ConfigTranslator::Refuse(const std::string& setting, const char* remedy) {
  status_.Update(absl::UnimplementedError(
      absl::StrCat(path_, " has ", setting, ", which tandem does not support; ", remedy)));
}

void ConfigTranslator::Set(const char* key, Metadata::Value value) {
  config_.metadata.Set(absl::StrCat(config_.architecture, ".", key), std::move(value));
}

int64_t ConfigTranslator::Size(const JsonView& object, const char* key, int64_t fallback) {
  constexpr int64_t kLargest = int64_t{1} << 30;
  const int64_t size = object[key].IsNull() ? fallback : object[key].Int().value_or(0);
  if (size >= 1 && size <= kLargest) return size;
  status_.Update(Damaged(path_, absl::StrCat("has no whole number from 1 to ", kLargest, " as '", key, "'")));
  return 1;
}

double ConfigTranslator::Positive(const JsonView& object, const char* key, double fallback) {
  const double value = object[key].IsNull() ? fallback : object[key].Real().value_or(0);
  if (value > 0) return value;
  status_.Update(Damaged(path_, absl::StrCat("has no positive number as '", key, "'")));
  return 1;
}

int64_t ConfigTranslator::Copy(const char* key, const char* source_key, int64_t fallback) {
  const int64_t size = Size(text_, source_key, fallback);
  Set(key, size);
  return size;
}

void ConfigTranslator::TranslateAttention() {
  constexpr int64_t kLargestHead = 1 << 16;
  const int64_t width = Copy("embedding_length", "hidden_size");
  const int64_t heads = Copy("attention.head_count", "num_attention_heads");
  Copy("attention.head_count_kv", "num_key_value_heads", heads);
  config_.head_size = Copy("attention.key_length", "head_dim",
                           name_.default_head_size > 0 ? name_.default_head_size : width / heads);
  if (config_.head_size % 2 != 0 || config_.head_size > kLargestHead) {
    Refuse(absl::StrCat("a head_dim of ", config_.head_size));
  }
  Set("attention.value_length", config_.head_size);
  Set("attention.layer_norm_rms_epsilon", Positive(text_, "rms_norm_eps", name_.default_eps));

  // Up to the window's length, sliding-window attention is ordinary attention.
  const int64_t context = Size(text_, "max_position_embeddings");
  const int64_t window = config_.family->Follows("attention.sliding_window") ? 0 : Window();
  Set("context_length", window > 0 ? std::min(context, window) : context);
  if (window > 0) Set("attention.sliding_window", window);
}

int64_t ConfigTranslator::Window() {
  const std::vector<JsonView> kinds = text_["layer_types"].Items();
  const auto slides = [](const JsonView& kind) { return kind.Text() == "sliding_attention"; };
  const bool any_slides = kinds.empty()
                              ? name_.slides_by_default || text_["use_sliding_window"].Bool() == true
                              : std::any_of(kinds.begin(), kinds.end(), slides);
  if (!any_slides) return 0;
  for (const auto& [key, value] : text_.Members()) {
    if (key == "sliding_window") return value.IsNull() ? 0 : Size(text_, "sliding_window");
  }
  return name_.default_window;
}

std::vector<int64_t> ConfigTranslator::TranslateWindows(int64_t usual_period) {
  constexpr int64_t kTooManyLayers = 4096;
  const int64_t layers = std::min(config_.Setting("block_count"), kTooManyLayers);
  if (layers == kTooManyLayers) Refuse("so many num_hidden_layers");
  const std::vector<JsonView> kinds = text_["layer_types"].Items();
  const bool listed = static_cast<int64_t>(kinds.size()) >= layers;
  if (!listed && !kinds.empty()) status_.Update(Damaged(path_, "has fewer layer_types than layers"));
  const int64_t period = Size(text_, "sliding_window_pattern", usual_period);
  std::vector<int64_t> slides(layers);
  bool is_usual = true;
  for (int64_t i = 0; i < layers; ++i) {
    if (listed && kinds[i].Text() == "linear_attention")
      Refuse("layer_types that include 'linear_attention'");
    slides[i] = static_cast<int64_t>(listed ? kinds[i].Text() == "sliding_attention" : (i + 1) % period != 0);
    is_usual &= (slides[i] == 1) == ((i + 1) % usual_period != 0);
  }
  Copy("attention.sliding_window", "sliding_window");
  if (!is_usual) Set("attention.sliding_window_pattern", slides);
  return slides;
}

JsonView ConfigTranslator::Rope() const { return rope_; }

std::string ConfigTranslator::RopeType() const {
  return Rope()["rope_type"].Or(Rope()["type"]).Text().value_or("default");
}

// Settings moved into rope_parameters with Transformers 5.
double ConfigTranslator::RopeSetting(const char* key, double fallback) {
  return Positive(Rope(), key, Positive(text_["rope_parameters"], key, Positive(text_, key, fallback)));
}

double ConfigTranslator::TranslateRopeBase(double usual_part) {
  const double base = RopeSetting("rope_theta", name_.default_rope_base);
  const double part = std::min(RopeSetting("partial_rotary_factor", usual_part), 1.0);
  if (usual_part == 1 && part != 1) Refuse("a partial_rotary_factor");
  Set("rope.freq_base", base);
  Set("rope.dimension_count", static_cast<int64_t>(static_cast<double>(config_.head_size) * part));
  return base;
}

void ConfigTranslator::TranslateRopeScaling() {
  const std::string type = RopeType();
  if (!Rope()["full_attention"].Or(Rope()["sliding_attention"]).IsNull())
    Refuse("rope_parameters for each kind of layer");
  if (type == "linear" || type == "yarn") {
    Set("rope.scaling.type", type);
    Set("rope.scaling.factor", Positive(Rope(), "factor"));
    if (type == "yarn") TranslateYarn(Rope());
  } else if (type != "default" && type != "mrope") {
    Refuse("the rope_type " + Quoted(type));
  }
}

void ConfigTranslator::TranslateYarn(const JsonView& rope) {
  Set("rope.scaling.original_context_length",
      Size(rope, "original_max_position_embeddings", Size(text_, "max_position_embeddings")));
  // The gain that Transformers takes must be the one that the settings so far give.
  const double factor = Positive(rope, "factor");
  const double above = rope["mscale"].Real().value_or(0);
  const double below = rope["mscale_all_dim"].Real().value_or(0);
  const double implied =
      above != 0 && below != 0 ? YarnGain(factor, above) / YarnGain(factor, below) : YarnGain(factor, 1);
  const double multiplier =
      config_.metadata.Float(config_.architecture + ".rope.scaling.yarn_log_multiplier").value_or(0);
  const double ours = YarnGain(factor, 1) / YarnGain(factor, multiplier);
  const bool rounds = rope.WithDefaults(R"({"truncate": true})")["truncate"].Bool() == true;
  const bool usually_rounds = config_.family->attention.rounds_yarn;
  if (!usually_rounds) Set("rope.scaling.yarn_truncate", rounds);
  if (Positive(rope, "beta_fast", 32) != 32 || Positive(rope, "beta_slow", 1) != 1 ||
      std::fabs(Positive(rope, "attention_factor", implied) - ours) > 1e-6 || (usually_rounds && !rounds)) {
    Refuse("YaRN with its own beta_fast, beta_slow, attention_factor, mscale, mscale_all_dim or truncate");
  }
}

void ConfigTranslator::TranslateFeedForward(const char* expert_size_key) {
  if (!has_experts_) {
    Copy("feed_forward_length", "intermediate_size");
    return;
  }
  config_.experts =
      Copy("expert_count", text_["num_local_experts"].IsNull() ? "num_experts" : "num_local_experts");
  Copy("expert_used_count", "num_experts_per_tok");
  Copy("expert_feed_forward_length", expert_size_key);
}

void TranslateTransformerConfig(ConfigTranslator& json) {
  json.TranslateRopeBase();
  json.TranslateRopeScaling();
  json.TranslateFeedForward();
}

int64_t HfConfig::Setting(const char* key, int64_t layer) const {
  const std::string name = absl::StrCat(architecture, ".", key);
  const auto list = metadata.Ints(name);
  return list.ok() ? (*list)->at(layer) : metadata.Int(name).value();
}

absl::StatusOr<HfConfig> TranslateHfConfig(const JsonView& root, const std::string& path) {
  const std::vector<JsonView> classes = root["architectures"].Items();
  std::string given = (classes.empty() ? root["model_type"] : classes.front()).Text().value_or("");
  if (absl::EndsWith(given, "Model")) given = root["model_type"].Text().value_or(given);  // It has no head.
  const auto is_given = [&](const HfName& name) {
    return absl::StartsWith(given, name.class_prefix) || given == name.model_type ||
           given == absl::StrCat(name.model_type, "_text");
  };
  for (const Family& family : Families()) {
    if (family.hf_wrapper && is_given(*family.hf_wrapper))
      given = root["text_config"]["model_type"].Text().value_or(given);
  }
  std::vector<std::string> known;
  for (const Family& family : Families()) {
    for (const Architecture& architecture : family.architectures) {
      for (const HfName& name : architecture.hf_names) {
        if (is_given(name)) return ConfigTranslator(path, root, family, architecture, name).Translate();
        known.emplace_back(name.title);
      }
    }
  }
  return absl::UnimplementedError(
      absl::StrCat(path, " describes the architecture ", Quoted(given), ", which tandem does not run; use a ",
                   absl::StrJoin(known.begin(), known.end() - 1, ", "), " or ", known.back(), " model"));
}

absl::StatusOr<HfConfig> ReadHfConfig(const std::string& folder) {
  const std::string path = folder + "/config.json";
  ASSIGN_OR_RETURN(const JsonView root, JsonView::Read(path));
  ASSIGN_OR_RETURN(HfConfig config, TranslateHfConfig(root, path));
  RETURN_IF_ERROR(ReadHfSampling(folder, config.metadata));
  return config;
}

}  // namespace tandem
