// qwen35 and qwen35moe: the gated delta rule, with gated attention in every few layers.
#include "models/arch/blocks.h"

namespace tandem {
namespace {

DeltaNet ReadDeltaNet(SpecBuilder& builder) {
  const int key_heads = builder.Count("ssm.group_count", 1024);
  const int value_heads = builder.Count("ssm.time_step_rank", 1024);
  builder.Require(value_heads % key_heads == 0, "its value heads are no multiple of its key heads");

  DeltaNet delta;
  delta.key_heads = builder.AddAxis("key_heads", key_heads);
  delta.values_per_key = value_heads / key_heads;
  delta.head_dim = builder.Count("ssm.state_size", 256);
  delta.taps = builder.Count("ssm.conv_kernel", 8);

  // Value head h uses key head h % key_heads, so the value heads are runs along the key heads' axis.
  const Extent channels = {delta.key_heads, delta.head_dim, /*repeats=*/2 + delta.values_per_key};
  const Extent values = {delta.key_heads, delta.head_dim, delta.values_per_key};
  const Extent heads = {delta.key_heads, 1, delta.values_per_key};
  delta.qkv = builder.Matrix("attn_qkv", channels, builder.Residual());
  delta.gate = builder.Matrix("attn_gate", values, builder.Residual());
  delta.alpha = builder.Matrix("ssm_alpha", heads, builder.Residual());
  delta.beta = builder.Matrix("ssm_beta", heads, builder.Residual());
  delta.out = builder.Matrix("ssm_out", builder.Residual(), values);
  delta.conv = builder.Table("ssm_conv1d.weight", channels, delta.taps);
  delta.decay = builder.Vector("ssm_a", heads);
  delta.dt_bias = builder.Vector("ssm_dt.bias", heads);
  delta.head_norm = builder.Norm("ssm_norm", delta.head_dim);
  return delta;
}

}  // namespace

void AddHybridLayers(SpecBuilder& builder, bool experts) {
  const AttentionStyle style = {/*adjacent_rope=*/false, /*qk_norm=*/true, /*gated=*/true};
  const Rope rope = ReadRope(builder, style);
  const int interval = builder.Count("full_attention_interval", 1024, 4);
  for (int index = 0; index < builder.layers() && builder.ok(); ++index) {
    builder.EnterLayer(index);
    Layer layer;
    layer.mixer_norm = builder.Norm("attn_norm", builder.Residual().width);
    if ((index + 1) % interval == 0) {
      layer.mixer = ReadAttention(builder, style, rope);
    } else {
      layer.mixer = ReadDeltaNet(builder);
    }
    layer.ffn_norm = builder.Norm("post_attention_norm", builder.Residual().width);
    if (experts) {
      layer.ffn = ReadMoe(builder, /*shared_expert=*/true);
    } else {
      layer.ffn = ReadMlp(builder);
    }
    builder.AddLayer(layer);
  }
}

}  // namespace tandem
