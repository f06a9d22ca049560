// llama, qwen2, qwen3 and qwen3moe: attention in every layer.
#include "models/arch/blocks.h"

namespace tandem {

void AddTransformerLayers(SpecBuilder& builder, const AttentionStyle& style, bool experts) {
  const Rope rope = ReadRope(builder, style);
  for (int index = 0; index < builder.layers() && builder.ok(); ++index) {
    builder.EnterLayer(index);
    Layer layer;
    layer.mixer_norm = builder.Norm("attn_norm", builder.Residual().width);
    layer.mixer = ReadAttention(builder, style, rope);
    layer.ffn_norm = builder.Norm("ffn_norm", builder.Residual().width);
    if (experts) {
      layer.ffn = ReadMoe(builder, /*shared_expert=*/false);
    } else {
      layer.ffn = ReadMlp(builder);
    }
    builder.AddLayer(layer);
  }
}

}  // namespace tandem
