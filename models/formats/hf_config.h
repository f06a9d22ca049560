#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/formats/json.h"
#include "models/metadata.h"

namespace tandem {

struct Architecture;
struct Family;
struct HfName;

// All that is read of a folder besides its weights, their index and its named chat templates.
inline constexpr const char* kHfSettingsFiles[] = {"config.json",
                                                   "generation_config.json",
                                                   "tokenizer.json",
                                                   "tokenizer_config.json",
                                                   "special_tokens_map.json",
                                                   "chat_template.jinja",
                                                   "chat_template.json",
                                                   "modules.json",
                                                   "1_Pooling/config.json"};

// A folder's config.json and generation_config.json as GGUF settings, and the facts that renaming its tensors
// needs.
struct HfConfig {
  // A whole number that the translation has set, named without the architecture's prefix. Of a list, it is
  // the layer's.
  int64_t Setting(const char* key, int64_t layer = 0) const;

  Metadata metadata;
  const Family* family = nullptr;
  std::string architecture;
  std::optional<bool> tied_head;
  int64_t head_size = 0;
  int64_t experts = 0;
  bool mxfp4_experts = false;
  bool global_values_are_keys = false;
  // If the norms of queries and keys have no weights in the folder: the factor that follows the queries'.
  std::optional<float> query_gain;
  int64_t vocabulary = 0;            // If config.json has it.
  std::vector<float> rope_divisors;  // A scaling of each frequency, which GGUF stores as a tensor.
};

// Refuses any setting that would change the model's output and that GGUF cannot express.
absl::StatusOr<HfConfig> ReadHfConfig(const std::string& folder);

// The same for config.json alone, which messages call `path`.
absl::StatusOr<HfConfig> TranslateHfConfig(const JsonView& root, const std::string& path);

// What a family translates config.json with. The first fault sticks, and reads go on with harmless values.
class ConfigTranslator {
 public:
  ConfigTranslator(std::string path, const JsonView& root, const Family& family,
                   const Architecture& architecture, const HfName& name);

  // Translates the number of layers, the heads and the context, and has the family do the rest.
  absl::StatusOr<HfConfig> Translate() &&;

  const JsonView& text() const { return text_; }
  HfConfig& config() { return config_; }
  bool has_experts() const { return has_experts_; }
  bool is_wrapped() const { return !root_["text_config"].IsNull(); }
  bool ok() const { return status_.ok(); }

  // Numbers above 0. One that is absent, and has no fallback, is a fault.
  int64_t Size(const JsonView& object, const char* key, int64_t fallback = 0);
  double Positive(const JsonView& object, const char* key, double fallback = 0);

  // `key` is GGUF's, without the architecture's prefix. Copy takes a size from text().
  void Set(const char* key, Metadata::Value value);
  int64_t Copy(const char* key, const char* source_key, int64_t fallback = 0);
  void Refuse(const std::string& setting, const char* remedy = "use another model");

  JsonView Rope() const;
  std::string RopeType() const;
  double RopeSetting(const char* key, double fallback);
  void SetRope(JsonView rope) {
    rope_ = std::move(rope);
  }  // For a family with several: the one to translate.
  // Returns the base. Only if a family usually rotates a part of each head may a model choose that part.
  double TranslateRopeBase(double usual_part = 1);
  void TranslateRopeScaling();  // None, linear or YaRN.
  // For a family that follows windows. Returns whether each layer has one, which by default all but every
  // `usual_period`th do.
  std::vector<int64_t> TranslateWindows(int64_t usual_period);
  // The dense block, or the routed experts.
  void TranslateFeedForward(const char* expert_size_key = "moe_intermediate_size");

 private:
  void TranslateAttention();
  int64_t Window();  // 0 if there is none.
  void TranslateYarn(const JsonView& rope);

  std::string path_;
  JsonView root_;
  JsonView text_;  // Models that also see images keep the language model's settings apart.
  JsonView rope_;
  const HfName& name_;
  bool has_experts_;
  HfConfig config_;
  absl::Status status_;
};

void TranslateTransformerConfig(ConfigTranslator& json);

}  // namespace tandem
