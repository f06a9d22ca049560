// The shapes that tests place and plan.
#pragma once

#include <string_view>
#include <vector>

#include "models/spec.h"
#include "tools/convert/synth.h"
#include "tools/convert/tiny_model.h"

namespace tandem {

inline const ModelSpec& FullSize() {
  static const ModelSpec spec = DescribeModel(SynthesizeModel(kSynthLayers, DType::kQ3_K)).value();
  return spec;
}

// Shapes that divide evenly by almost nothing, in blocks of 1, 32 and 256 weights.
inline const std::vector<ModelSpec>& OddModels() {
  static const std::vector<ModelSpec> specs = [] {
    std::vector<ModelSpec> all = {FullSize()};
    for (const std::string_view architecture : kArchitectures) {
      TinyModel m(architecture);
      m.types = {DType::kF16, DType::kQ8_0, DType::kQ4_0};
      m.layers = 5, m.width = 32, m.vocabulary = 331, m.heads = 10, m.kv_heads = 5, m.head_dim = 16;
      m.ffn = 224, m.expert_ffn = 96, m.shared_ffn = 160, m.key_heads = 3, m.value_heads = 6,
      m.state_dim = 16;
      all.push_back(DescribeModel(m.Build()).value());
    }
    return all;
  }();
  return specs;
}

}  // namespace tandem
