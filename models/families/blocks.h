// The blocks that families have in common, read from the builder's current layer.
#pragma once

#include <string>

#include "models/families/builder.h"

namespace tandem {

struct AttentionStyle {
  bool adjacent_rope = false;  // In GGUF files. A Hugging Face folder always pairs a head's halves.
  bool qk_norm = false;
  bool gated = false;
  bool gates_apart = false;      // The gates are a matrix of their own, not rows among the queries'.
  bool qkv_biases = false;       // Every model has them. In any family, those that a file has are read.
  bool scales_scores = false;    // The family sets Attention::score_scale.
  bool unscaled_scores = false;  // That scale is 1, and the norms of queries and keys keep the scores small.
  bool values_may_be_keys = false;  // A layer may lack attn_v.
  bool rounds_yarn = true;          // Unless the file says, YaRN's ramp starts and ends at whole pairs.
  double rope_base = 1e4;           // Unless the file says.
};

// YaRN multiplies queries and keys by this, or by the ratio of two such.
double YarnGain(double factor, double multiplier);

// Rotary frequencies, with Llama 3, linear or YaRN scaling if the model asks. Call at the top level.
Rope ReadRope(SpecBuilder& builder, const AttentionStyle& style);

// The same for windowed layers that have a base of their own, and no scaling.
Rope ReadLocalRope(SpecBuilder& builder);

// The layer's window, or 0. Unless the file lists the layers' kinds, every `usual_period`th has none.
int ReadWindow(SpecBuilder& builder, int usual_period);

// The cap on the logits, if the model has one.
void ReadLogitCap(SpecBuilder& builder);

// Under a `window`, the heads may have a length of their own.
Attention ReadAttention(SpecBuilder& builder, const AttentionStyle& style, const Rope& rope, int window = 0);
Mlp ReadFeedForward(SpecBuilder& builder, const std::string& size_key, const std::string& suffix, int count);
Mlp ReadMlp(SpecBuilder& builder);
Moe ReadMoe(SpecBuilder& builder, bool shared_expert);

// Attention, and then a feed-forward block or routed experts, in every layer.
void AddTransformerLayers(SpecBuilder& builder, const AttentionStyle& style, bool experts);

}  // namespace tandem
