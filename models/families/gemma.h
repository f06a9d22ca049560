// What Gemma 3 and 4 have in common: norms on both sides of each block, GELU, a scaled embedding, and
// windowed layers with a RoPE of their own between global ones. Muse Glimmer has the same norms.
#pragma once

#include "models/families/family.h"

namespace tandem {

inline constexpr int kGemmaPeriod = 6;  // Usually, every so many layers one is global.

// With the members that do not differ between them.
Family GemmaFamily();

// The embedding's scale and the logits' cap.
void ReadGemmaEnds(SpecBuilder& builder);

// The builder's current layer, with its four norms and no blocks.
Layer ReadGemmaNorms(SpecBuilder& builder);

// The cap, and the RoPE of windowed layers. Leaves the translator's RoPE at that of the global ones.
void TranslateGemmaConfig(ConfigTranslator& json);

void TranslateGemmaLayer(TensorTranslator& layer);
void ListGemmaNorms(ShapeLister& shapes);
void ListGemmaLayer(ShapeLister& shapes, int64_t layer);  // Those, attention and a dense block.

}  // namespace tandem
