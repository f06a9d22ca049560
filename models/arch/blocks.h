// The blocks that architectures have in common, read from the builder's current layer.
#pragma once

#include <string>

#include "models/arch/builder.h"

namespace tandem {

struct AttentionStyle {
  bool adjacent_rope = false;
  bool qk_norm = false;
  bool gated = false;
};

// Rotary frequencies, with Llama 3, linear or YaRN scaling if the model asks. Call at the top level.
Rope ReadRope(SpecBuilder& builder, const AttentionStyle& style);

Attention ReadAttention(SpecBuilder& builder, const AttentionStyle& style, const Rope& rope);
Mlp ReadMlp(SpecBuilder& builder);
Moe ReadMoe(SpecBuilder& builder, bool shared_expert);

// The families; each adds its layers.
void AddTransformerLayers(SpecBuilder& builder, const AttentionStyle& style, bool experts);
void AddHybridLayers(SpecBuilder& builder, bool experts);

}  // namespace tandem
