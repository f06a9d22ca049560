#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/checkpoint.h"
#include "models/formats/hf_config.h"

namespace tandem {

// A Hugging Face folder's language model under GGUF's names, order of rows and conventions. Vectors,
// routers and convolutions are F32, and all other matrices keep their type.
absl::StatusOr<std::vector<Tensor>> ReadHfTensors(const std::string& folder, const HfConfig& config);

// What a family translates a layer's tensors with. They are taken out of the source as they are renamed, so
// that what remains is unknown. Whether the model has all that it needs is for DescribeModel to say. The
// first fault sticks.
class TensorTranslator {
 public:
  using Conversion = std::function<Tensor(Tensor)>;

  TensorTranslator(const std::string& folder, const HfConfig& config) : folder_(folder), config_(config) {}

  // Translates the embedding, the head and the routed experts, and has the family do the rest of each layer.
  absl::StatusOr<std::vector<Tensor>> Translate(std::vector<Tensor> source) &&;

  const HfConfig& config() const { return config_; }
  int64_t index() const { return index_; }  // Of the layer.

  // Names are relative to the layer. A source that is absent is passed over.
  void Rename(const char* source, const char* target, const Conversion& convert = {});
  void RenameNorm(const char* source, const char* target);
  std::optional<Tensor> Take(const std::string& name);
  void Put(const char* target, Tensor tensor);
  void RenameAttention();
  void RenameFeedForward();

  // Returns `fits`, and notes a fault in the tensor's shape if it does not.
  bool Expect(bool fits, const Tensor& tensor);
  // Notes a fault unless the layer has this source exactly if `wanted`, which follows from `setting`.
  void ExpectPresence(const char* source, bool wanted, const char* setting);

 private:
  void Fail(const std::string& name, const char* fault);
  void TieHead();
  void TranslateLayer(std::string from, int64_t layer);
  void TranslateMtp(int64_t layer);
  void StackExperts(const std::string& prefix, const char* part);
  Tensor InterleaveHalves(const Tensor& tensor);

  const std::string& folder_;
  const HfConfig& config_;
  std::map<std::string, Tensor> source_;
  std::vector<Tensor> result_;
  int64_t index_ = 0;
  std::string from_;  // The layer's prefix in the source,
  std::string to_;    // and in the result.
  absl::Status status_;
};

void TranslateTransformerLayer(TensorTranslator& layer);

}  // namespace tandem
